"""Pictures, sounds and labels, as people really save them."""

import io
import struct
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

from ranvier import InputError
from ranvier.graph.dims import symbol
from ranvier.graph.source import Port
from ranvier.graph.types import Quantization
from ranvier.tools.media import ranges
from ranvier.tools.media.inputs import Reader
from ranvier.tools.media.preparation import Normalization, Preparation
from tests.support.commands import failure, identity_model, ranvier, report

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
# What Pillow saves as a PNG of 16 bits with a transparent colour.
DEEP_PNG = np.int32 if Image.__version__.startswith("10.") else np.uint16
GREY = PIXELS[..., 0]
AS_THEY_ARE = Normalization((0,), (1,))


def read(file, shape, dtype=np.uint8, quantization=None, normalization=None, rate=16000, **more):
    file.seek(0)
    port = Port("x", np.dtype(dtype), shape, quantization)
    how = Preparation(normalization or ranges.guessed(port), rate=rate, **more)
    (feed,) = Reader([port], [how]).from_file(file)
    assert feed.array.dtype == dtype
    return feed.array


def saved(picture, kind="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture).save(
        file, kind, **options
    )
    return file


def with_palette():
    picture = Image.frombytes("P", (8, 6), bytes(range(48)))
    picture.putpalette(PIXELS.tobytes())
    return picture


@pytest.mark.parametrize(
    "file",
    [
        saved(PIXELS),
        saved(PIXELS, "BMP"),
        saved(PIXELS, "WEBP", lossless=True),
        saved(Image.fromarray(PIXELS).convert("RGBA")),
        saved(Image.fromarray(PIXELS).convert("CMYK"), "TIFF"),
        saved(with_palette()),
        saved(with_palette(), "GIF"),
    ],
)
def test_colour_pictures_read_alike(file):
    np.testing.assert_array_equal(read(file, (1, 6, 8, 3)), PIXELS[None])


@pytest.mark.parametrize(
    "file",
    [
        saved(GREY),
        saved(Image.fromarray(GREY).convert("LA")),
        saved(Image.fromarray(GREY).convert("RGB")),
        saved(GREY.astype("<u2") * 257),
        saved((GREY.astype(np.uint16) * 257).astype(">u2"), "TIFF"),
        saved(GREY.astype(np.int32) * 257, "PPM"),
        saved(GREY.astype(np.float32) / 255, "TIFF"),
    ],
)
def test_grey_pictures_read_alike(file):
    np.testing.assert_array_equal(read(file, (1, 6, 8, 1))[0, ..., 0], GREY)
    np.testing.assert_array_equal(read(file, (1, 6, 8, 3))[0], np.dstack([GREY] * 3))


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_turns_a_picture_upright(kind, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = saved(np.rot90(PIXELS, turns), kind, exif=exif, lossless=True)
    np.testing.assert_array_equal(read(file, (1, 6, 8, 3))[0], PIXELS)


@pytest.mark.parametrize("tag", [(0x11A, 2, 3, b"72"), (0x128, 4, 1, b"\xff\xff\xff")])
def test_a_spoilt_exif_tag_does_not_matter(tag):
    def exif(*tags):
        entries = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
        return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)

    file = saved(np.rot90(PIXELS), exif=exif((0x112, 3, 1, b"\6"), tag))
    np.testing.assert_array_equal(read(file, (1, 6, 8, 3))[0], PIXELS)


def test_a_lab_picture_can_be_made_grey():
    file = saved(Image.fromarray(GREY).convert("RGB").convert("LAB"), "TIFF")
    np.testing.assert_allclose(read(file, (6, 8)), GREY.astype(int), atol=2)


def test_an_array_of_grey_pixels_needs_no_channel_axis():
    np.save(file := io.BytesIO(), GREY)
    found = read(file, (1, 6, 8, 1), np.float32)
    np.testing.assert_allclose(found[0, ..., 0], GREY / 127.5 - 1, rtol=1e-6)


def test_what_is_transparent_is_white():
    alpha = np.where(GREY > 128, 255, 0).astype(np.uint8)
    found = read(saved(np.dstack([PIXELS, alpha])), (1, 6, 8, 3))[0]
    np.testing.assert_array_equal(found, np.where(alpha[..., None], PIXELS, 255))
    assert read(saved(with_palette(), transparency=0), (1, 6, 8, 3))[0, 0, 0].tolist() == [255] * 3


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((1, 3, 6, 8), PIXELS.transpose(2, 0, 1)[None]),
        ((3, 6, 8), PIXELS.transpose(2, 0, 1)),
        ((6, 8, 3), PIXELS),
        ((symbol("n"), 3, symbol("h"), symbol("w")), PIXELS.transpose(2, 0, 1)[None]),
        ((1, 6, 8), np.asarray(Image.fromarray(PIXELS).convert("L"))[None]),
    ],
)
def test_the_input_decides_the_layout(shape, expected):
    np.testing.assert_array_equal(read(saved(PIXELS), shape), expected, strict=True)


@pytest.mark.parametrize(
    ("dtype", "quantization", "normalization", "expected"),
    [
        (np.float32, None, None, PIXELS / 127.5 - 1),
        (np.float32, None, Normalization((1, 2, 3), (4,)), (PIXELS - [1, 2, 3]) / 4),
        (np.int8, (1 / 255, -128), None, PIXELS - 128.0),
        (np.uint8, (1 / 127.5, 127), Normalization((127.5,), (127.5,)), PIXELS),
        (np.int8, (2.0, -100), AS_THEY_ARE, np.round(PIXELS / 2) - 100),
        (np.int8, (0.5, 0), AS_THEY_ARE, np.minimum(PIXELS * 2.0, 127)),
        (np.int16, (1 / 128, 0), None, PIXELS * 128.0),
        (np.int32, None, None, PIXELS),
    ],
)
def test_pixels_are_scaled_for_the_input(dtype, quantization, normalization, expected):
    quantization = quantization and Quantization.per_tensor(*quantization)
    found = read(saved(PIXELS), (1, 6, 8, 3), dtype, quantization, normalization=normalization)
    np.testing.assert_allclose(found[0], expected, rtol=1e-6)


def test_what_cannot_be_a_picture_is_refused():
    with pytest.raises(InputError, match="holds no picture"):
        read(saved(PIXELS), (1, 640))
    with pytest.raises(InputError, match="3 channels"):
        read(saved(PIXELS), (1, 6, 8, 3), normalization=Normalization((1, 2), (1,)))


def tone(rate, seconds=1):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)


def recorded(samples, rate, kind="WAV", subtype=None):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=kind)
    return file


@pytest.mark.parametrize(
    "file",
    [
        recorded(tone(16000), 16000),
        recorded(tone(16000), 16000, "FLAC", "PCM_24"),
        recorded(tone(16000), 16000, "WAVEX", "FLOAT"),
        recorded(tone(8000), 8000),
        recorded(np.outer(tone(44100, 5), [0.5, 1.5]), 44100),
    ],
)
def test_recordings_read_alike(file):
    # A tone that starts and stops at once is not band-limited, so resampling rounds off its ends.
    inner = np.s_[64:-64]
    found = read(file, (1, 16000), np.float32)[0]
    np.testing.assert_allclose(found[inner], tone(16000)[inner], atol=1e-3)


def test_resampling_does_not_wrap_the_end_round_to_the_start():
    late = np.r_[np.zeros(40000), np.full(4100, 0.9)]
    assert np.abs(read(recorded(late, 44100), (16000,), np.float32)[:8000]).max() < 1e-5


@pytest.mark.parametrize(("kind", "subtype"), [("MP3", None), ("WAV", "GSM610"), ("CAF", None)])
def test_compressed_recordings_are_read_whole(kind, subtype):
    found = read(recorded(tone(16000), 16000, kind, subtype), (symbol("t"),), np.float32)
    assert np.abs(found[:16000] - tone(16000)).mean() < 0.02


def test_a_recording_is_fitted_to_the_input():
    file = recorded(tone(16000, 0.5), 16000)
    padded = read(file, (16000,), np.float32)
    np.testing.assert_allclose(padded, np.pad(tone(16000, 0.5), (0, 8000)), atol=1e-4)
    assert read(file, (symbol("n"), symbol("t")), np.float32, rate=8000).shape == (1, 4000)
    file.seek(0)
    pcm, _ = soundfile.read(file, dtype="int16")
    np.testing.assert_array_equal(read(file, (1, 8000, 1), np.int16).ravel(), pcm)


@pytest.mark.parametrize(
    ("file", "shape", "cause"),
    [
        (io.BytesIO(b"RIFF\0\0\0\0WAVEjunk"), (100,), "cannot be decoded"),
        (recorded(np.zeros(0), 16000), (100,), "no samples"),
        (recorded(tone(16000), 16000), (1, 49, 10, 1), "holds no waveform"),
    ],
)
def test_a_bad_recording_is_refused(file, shape, cause):
    with pytest.raises(InputError, match=cause):
        read(file, shape, np.float32)


@pytest.fixture
def classify():
    np.save("x.npy", np.array([[0.1, 0.2, 0.7]], np.float32))
    return "run", identity_model("m.onnx", [1, 3]), "x.npy", "--labels", "labels.txt"


@pytest.mark.parametrize(
    "text",
    [
        "ant\nbee, wasp\ncafé",
        "\ufeffant\r\nbee, wasp\r\ncafé\r\n\r\n",
        "ant\rbee, wasp\rcafé\r",
        "\n ant \n\tbee, wasp\ncafé\n  \n",
        "ant\n\nbee, wasp\n\ncafé\n",
        "0 ant\n1 bee, wasp\n2 café\n",
        "background\nant\nbee, wasp\ncafé\n",
    ],
)
def test_label_files_read_alike(classify, text):
    Path("labels.txt").write_bytes(text.encode())
    (top,) = report(*classify)["outputs"][0]["top"]
    assert [entry["label"] for entry in top] == ["café", "bee, wasp", "ant"]


def test_a_blank_line_may_stand_for_a_class_with_no_name(classify):
    Path("labels.txt").write_text("ant\n\ncat\n")
    (top,) = report(*classify)["outputs"][0]["top"]
    assert [entry["label"] for entry in top] == ["cat", "", "ant"]


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"Labels\nant\nbee\ncat\n", "4 labels, but the model has 3 classes"),
        (b"\n", "no labels"),
        ("a\nb\nc".encode("utf-16"), "not UTF-8"),
        ("a\nb\nc".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_a_bad_label_file_is_explained(classify, contents, cause):
    Path("labels.txt").write_bytes(contents)
    assert cause in failure(*classify)


def test_a_label_cannot_steer_the_terminal(classify):
    Path("labels.txt").write_text("a\nb\n\x1b]0;title\x07{c}\n")
    assert r"\x1b]0;title\x07{c}" in ranvier(*classify).stdout


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'index,mid,display_name\n0,/m/a,ant\n2,/m/c,café\n1,/m/b,"bee, wasp"\n'),
        ("a.csv", "Class ID;Name\r\n0;ant\r\n1;bee, wasp\r\n2;café\r\n"),
        ("a.csv", '0,ant\n1,"bee, wasp"\n2,café\n'),
        ("a.csv", 'label\nant\n"bee, wasp"\ncafé\n'),
        ("a.json", '["ant", "bee, wasp", "café"]'),
        ("a.json", '{"2": ["n3", "café"], "0": ["n1", "ant"], "1": ["n2", "bee, wasp"]}'),
        ("a.json", '{"café": 2, "ant": 0, "bee, wasp": 1}'),
        ("config.json", '{"id2label": {"0": "ant", "1": "bee, wasp", "2": "café"}, "depth": 2}'),
        ("a.txt", "{0: 'ant', 1: 'bee, wasp',\n 2: 'café'}"),
    ],
)
def test_labels_in_csv_and_json_read_alike(classify, name, text):
    Path(name).write_bytes(text.encode())
    # A config beside the model needs no flag.
    arguments = classify[:3] if name == "config.json" else (*classify[:-1], name)
    (top,) = report(*arguments)["outputs"][0]["top"]
    assert [entry["label"] for entry in top] == ["café", "bee, wasp", "ant"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0 degrees\n120 degrees\n240 degrees", "240 degrees"),
        ("0 degrees\n1 degrees\n2 degrees", "2 degrees"),
        ("0 - 9\n10 - 19\n20 - 29", "20 - 29"),
        ("1 star\n2 stars\n3 stars", "3 stars"),
        ("0 ant\n2 cat", "cat"),
    ],
)
def test_a_number_may_be_part_of_a_label(classify, text, expected):
    Path("labels.txt").write_text(text)
    assert report(*classify)["outputs"][0]["top"][0][0]["label"] == expected


@pytest.mark.parametrize("text", ["0 ant\n2 cat\n3 dog", "1 ant\n2 cat\n4 dog"])
def test_a_gap_in_the_numbers_never_shifts_the_labels(classify, text):
    Path("labels.txt").write_text(text)
    assert "numbered" in failure(*classify)


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2\n3,4e-1\n5,6",
        "\ufeffBMI,P1\r\n1.5, -2\r\n\r\n3, 0.4\r\n5, 6\r\n",
        "Sensor 7\nx;y\n1,5;-2\n3;0,4\n5;6\n;\n",
        "# a comment\n 1.5  -2\n 3   0.4\n 5   6\n",
        ",0,1\n0,1.5,-2\n1,3,0.4\n2,5,6\n",
        "0,1\n1.5,-2.0\n3.0,0.4\n5.0,6.0\n",
        "1.5\t-2\t3\t0.4\t5\t6\n",
    ],
)
def test_rows_of_numbers_read_alike(text):
    found = read(io.BytesIO(text.encode()), (symbol("n"), 3, 2), np.float32)
    np.testing.assert_array_equal(found, np.float32([[[1.5, -2], [3, 0.4], [5, 6]]]))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,2\n3,x\n5,6", "line 2, column 2 has 'x'"),
        ("1,2\n#N/A,4\n5,6", "line 2, column 1 has '#N/A'"),
        ("1,2\n3\n5,6", "line 2 has 1 value"),
        ("1,2,3\n4,5,6", "2 rows of 3 numbers"),
        ("1,234;2\n3;4\n5;6", "decimals or thousands"),
        ("1,2\n3,4\n5,6", "real values or what 'x' stores"),
    ],
)
def test_doubtful_rows_are_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        read(io.BytesIO(text.encode()), (1, 3, 2), np.int8, Quantization.per_tensor(0.1))


def tiff(bits, photometric, row):
    data = row * 2
    tags = {256: 2, 257: 2, 258: bits, 259: 1, 262: photometric, 273: 8, 278: 2, 279: len(data)}
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    header = b"II*\0" + struct.pack("<I", 8 + len(data))
    return io.BytesIO(header + data + struct.pack("<H", len(tags)) + entries + bytes(4))


@pytest.mark.parametrize(
    "file",
    [
        tiff(12, 1, bytes([0xFF, 0xF8, 0x08])),
        tiff(16, 0, struct.pack("<2H", 0, 32639)),
        saved(np.float32([[1.001, 0.502]] * 2), "TIFF"),
        saved(np.int32([[255, 128]] * 2), "TIFF"),
        saved(np.array([[0, 32896]] * 2, DEEP_PNG), transparency=0),
    ],
)
def test_deep_pictures_are_scaled(file):
    assert read(file, (2, 2))[0].tolist() == [255, 128]


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (saved(GREY.astype(np.uint16) * 16), "12 bits or fewer"),
        (saved(GREY.astype(np.int32) * 1000, "TIFF"), "32-bit integers"),
        (saved(GREY.astype(np.float32) - 128, "TIFF"), "32-bit floats"),
        (saved(GREY, "TIFF", save_all=True, append_images=[with_palette()]), "several pages"),
        (saved(Image.fromarray(PIXELS).convert("CMYK"), "TIFF"), "fourth channel"),
        (saved(GREY, "EPS"), "not an array, a picture or a sound"),
        (io.BytesIO(b"\xc5\xd0\xd3\xc6" + bytes(40)), "not an array, a picture or a sound"),
    ],
)
def test_doubtful_pictures_are_refused_by_name(file, cause):
    with pytest.raises(InputError, match=cause):
        read(file, (1, 6, 8, 4))


def test_a_fourth_channel_is_resized_apart_from_the_others():
    found = read(saved(np.full((8, 8, 4), [200, 100, 50, 0], np.uint8)), (1, 4, 4, 4), bgr=True)
    np.testing.assert_array_equal(found, np.full((1, 4, 4, 4), [50, 100, 200, 0]))
