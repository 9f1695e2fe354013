"""MediaPipe's warps, which LiteRT lacks, against crops whose contents are plain to see."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import ranvier
from tests.support.tflite_models import DEVICES, Model, Spec, assert_same, run_ranvier

pytestmark = pytest.mark.parametrize("device", DEVICES)
IMAGE = np.random.default_rng(0).standard_normal((2, 8, 8, 3)).astype(np.float32)


def warp(device, name, *inputs, version=2, **options):
    model = Model()
    operands = [model.input(Spec(x.shape)) for x in inputs]
    custom = flexbuffers.Dumps(options) if options else b""
    model.outputs(model.op(name, operands, custom=custom, operator_version=version))
    return run_ranvier(ranvier.load(model.to_bytes()), [inputs], device)[0][0]


def transforms(*rows):
    return np.float32([[*pair, [0, 0, 1, 0], [0, 0, 0, 1]] for pair in rows])


# The first crop starts at (2, 1). The second is the image's last four columns, turned a quarter.
CROPS = transforms([[1, 0, 0, 2], [0, 1, 0, 1]], [[0, -1, 0, 8], [1, 0, 0, 1]])


def test_the_crop_is_the_level_box_round_the_landmarks(device):
    # A box of 10 by 5 about (20, 30), whose long side rises 3 in 4.
    corners = np.array([[-5, -2.5], [5, -2.5], [5, 2.5], [-5, 2.5]])
    turned = corners @ [[0.8, 0.6], [-0.6, 0.8]] + [20, 30]
    landmarks = np.pad(turned, [(0, 1), (0, 1)], constant_values=99)[None].astype(np.float32)
    options = {"subset_idxs": [0, 1, 2, 3], "left_rotation_idx": 0, "right_rotation_idx": 1}
    options |= {"output_width": 4, "output_height": 5, "scale_x": 2.0, "scale_y": 1.0}
    found = warp(device, "Landmarks2TransformMatrix", landmarks, **options)
    assert_same(found, transforms([[4, -0.6, 0, 13.5], [3, 0.8, 0, 22]]))


@pytest.mark.parametrize("count", [2, 3])
def test_landmarks_go_back_to_the_image(device, count):
    landmarks = np.float32([[[1, 2, 9]], [[1, 2, 7]]])[..., :count].copy()
    found = warp(device, "TransformLandmarks", landmarks, CROPS)
    assert_same(found, np.float32([[[3, 3, 9]], [[6, 2, 7]]])[..., :count])


def test_each_item_is_cropped_by_its_own_transform(device):
    found = warp(device, "TransformTensorBilinear", IMAGE, CROPS, output_height=4, output_width=3)
    assert_same(found, np.stack([IMAGE[0, 1:5, 2:5], np.rot90(IMAGE[1, 1:4, 4:])]))


def test_a_crop_is_interpolated_and_is_zero_beyond_the_last_centre(device):
    shift = transforms([[1, 0, 0, 0.25], [0, 1, 0, 0]])
    size = {"output_height": 8, "output_width": 8}
    expected = 0.75 * IMAGE[:1] + 0.25 * np.roll(IMAGE[:1], -1, 2)
    expected[:, :, -1] = 0
    assert_same(warp(device, "TransformTensorBilinear", IMAGE[:1], shift, **size), expected)


def test_resampling_fades_at_the_edge(device):
    places = np.stack(np.meshgrid(np.arange(8), np.arange(8) - 0.25), -1) * np.ones((2, 1, 1, 1))
    places[1, 0, 0] = 1e30, np.nan
    expected = 0.75 * IMAGE + 0.25 * np.pad(IMAGE, [(0, 0), (1, 0), (0, 0), (0, 0)])[:, :-1]
    expected[1, 0, 0] = 0
    assert_same(warp(device, "Resampler", IMAGE, places.astype(np.float32), version=1), expected)
