// What WGSL does not promise of floats. A compiler may assume that there is no NaN and no infinity,
// so those are told by their bits. It may also fuse, reorder or loosely round, so the steps that
// decide an integer are done in integers.

// A function's result is no constant expression, which could not be infinite.
fn float_of(bits: u32) -> f32 {
    return bitcast<f32>(bits);
}

fn size_bits(x: f32) -> u32 {
    return bitcast<u32>(x) & 0x7fffffffu;
}

fn sign_bit(x: f32) -> u32 {
    return bitcast<u32>(x) & 0x80000000u;
}

fn is_nan(x: f32) -> bool {
    return size_bits(x) > 0x7f800000u;
}

// Finite and not zero.
fn is_plain(x: f32) -> bool {
    return size_bits(x) - 1u < 0x7f7fffffu;
}

fn keep_nan(x: f32, result: f32) -> f32 {
    return select(result, x, is_nan(x));
}

// An integer that sorts as the float does.
fn rank_of(x: f32) -> i32 {
    return select(i32(size_bits(x)), -i32(size_bits(x)), sign_bit(x) != 0u);
}

fn float_max(a: f32, b: f32) -> f32 {
    return keep_nan(a, keep_nan(b, select(a, b, rank_of(b) > rank_of(a))));
}

fn float_min(a: f32, b: f32) -> f32 {
    return keep_nan(a, keep_nan(b, select(a, b, rank_of(b) < rank_of(a))));
}

// The mantissa, with bit 23 set unless it is zero, and the power of two that it counts in.
fn float_parts(x: f32) -> vec2<i32> {
    let field = size_bits(x) >> 23u;
    let mantissa = (size_bits(x) & 0x7fffffu) | (min(field, 1u) << 23u);
    let shift = countLeadingZeros(mantissa) - 8u;
    return vec2(i32(mantissa << shift), i32(max(field, 1u)) - 150 - i32(shift));
}

fn shift_to_even(x: u32, count: i32) -> u32 {
    let less = u32(clamp(count, 1, 32) - 1);
    let kept = (x >> less) >> 1u;
    let rest = x & ((2u << less) - 1u);
    let rounded = kept + u32(rest > (1u << less) - (kept & 1u));
    return select(select(rounded, 0u, count > 32), x << (u32(-count) & 31u), count <= 0);
}

// The float nearest to `mantissa * 2**power`. An inexact mantissa has 26 bits, and is odd.
fn nearest_float(negative: u32, mantissa: u32, power: i32) -> f32 {
    let unit = max(power + 8 - i32(countLeadingZeros(mantissa)), -149);
    let bits = (u32(min(unit, 105) + 149) << 23u) + shift_to_even(mantissa, unit - power);
    return float_of(negative | select(min(bits, 0x7f800000u), 0u, mantissa == 0u));
}

fn wide_to_float(is_negative: bool, size: vec2<u32>) -> f32 {
    let spare = min(wide_leading_zeros(size), 63u);
    let top = wide_shift_left(size, spare);
    return nearest_float(u32(is_negative) << 31u, top.y | u32(top.x != 0u), 32 - i32(spare));
}

// The whole part of the magnitude, saturated.
fn float_to_wide(x: f32) -> vec2<u32> {
    let parts = float_parts(x);
    let mantissa = vec2(u32(parts.x), 0u);
    let raised = wide_shift_left(mantissa, u32(clamp(parts.y, 0, 40)));
    let whole = wide_shift_right(raised, u32(clamp(-parts.y, 0, 63)));
    return select(select(whole, vec2(0xffffffffu), parts.y > 40), vec2(0u), is_nan(x));
}

fn half_to_float(bits: u32) -> f32 {
    let size = bits & 0x7fffu;
    let normal = (size << 13u) + select(0x38000000u, 0x70000000u, size >= 0x7c00u);
    let small = bitcast<u32>(f32(size) * 0x1p-24f);
    return float_of(((bits & 0x8000u) << 16u) | select(normal, small, size < 0x400u));
}

fn float_to_half(x: f32) -> u32 {
    let parts = float_parts(x);
    let unit = max(parts.y + 13, -24);
    let bits = (u32(unit + 24) << 10u) + shift_to_even(u32(parts.x), unit - parts.y);
    return (sign_bit(x) >> 16u) | select(min(bits, 0x7c00u), 0x7e00u, is_nan(x));
}

fn exact_add(a: f32, b: f32) -> f32 {
    let swaps = size_bits(b) > size_bits(a);
    let large = select(a, b, swaps);
    let small = select(b, a, swaps);
    let p = float_parts(large);
    let q = float_parts(small);
    let gap = u32(clamp(p.y - q.y, 0, 31));
    let full = u32(q.x) << 6u;
    let part = (full >> gap) | u32((full & ((1u << gap) - 1u)) != 0u);
    let total = (u32(p.x) << 6u) + select(part, 0u - part, sign_bit(a) != sign_bit(b));
    let negative = select(sign_bit(large), sign_bit(a) & sign_bit(b), total == 0u);
    let cancels = (size_bits(small) == 0x7f800000u) & (sign_bit(a) != sign_bit(b));
    let special = select(large, float_of(0x7fc00000u), cancels);
    return select(nearest_float(negative, total, p.y - 6), special, p.y > 104);
}

fn exact_mul(a: f32, b: f32) -> f32 {
    let negative = sign_bit(a) ^ sign_bit(b);
    let p = float_parts(a);
    let q = float_parts(b);
    let whole = unsigned_product(u32(p.x), u32(q.x));
    let mantissa = (whole.y << 16u) | (whole.x >> 16u) | u32((whole.x & 0xffffu) != 0u);
    let largest = max(size_bits(a), size_bits(b));
    let special = float_of(negative | select(largest, 0x7fc00000u, mantissa == 0u));
    let plain = nearest_float(negative, mantissa, p.y + q.y + 16);
    return select(plain, special, largest >= 0x7f800000u);
}

// The hardware's quotient may be 2.5 units off, which the remainder in integers makes good.
fn exact_div(a: f32, b: f32) -> f32 {
    let negative = sign_bit(a) ^ sign_bit(b);
    let p = float_parts(a);
    let q = float_parts(b);
    let divisor = max(u32(q.x), 0x800000u);
    let under = u32(f32(p.x) / f32(divisor) * 0x1p26f) - 60u;
    let rest = (u32(p.x) << 26u) - under * divisor;
    let mantissa = (under + rest / divisor) | u32(rest % divisor != 0u);
    let is_undefined = is_nan(a) | is_nan(b) | (size_bits(a) == size_bits(b));
    let limit = select(0u, 0x7f800000u, size_bits(a) > size_bits(b));
    let special = float_of(select(negative | limit, 0x7fc00000u, is_undefined));
    let plain = nearest_float(negative, mantissa, p.y - q.y - 26);
    return select(special, plain, is_plain(a) & is_plain(b));
}

fn float_sqrt(x: f32) -> f32 {
    return select(select(x, sqrt(x), is_plain(x)), float_of(0x7fc00000u), rank_of(x) < 0);
}

fn exact_sqrt(x: f32) -> f32 {
    let parts = float_parts(x);
    let shift = 28 + (parts.y & 1);
    let square = wide_shift_left(vec2(u32(parts.x), 0u), u32(shift));
    var root = u32(sqrt(f32(parts.x) * f32(1u << u32(shift)))) - 128u;
    for (var more = 128u; more > 0u; more >>= 1u) {
        root += select(more, 0u, wide_below(square, unsigned_product(root + more, root + more)));
    }
    let mantissa = root | u32(any(unsigned_product(root, root) != square));
    let plain = nearest_float(0u, mantissa, (parts.y - shift) >> 1u);
    return select(float_sqrt(x), plain, is_plain(x) & (sign_bit(x) == 0u));
}

fn float_round_away(x: f32) -> f32 {
    let whole = trunc(abs(x));
    let size = select(whole, whole + 1.0, abs(x) - whole >= 0.5);
    return select(float_of(bitcast<u32>(size) | sign_bit(x)), x, size_bits(x) >= 0x4b000000u);
}

fn float_sign(x: f32) -> f32 {
    return keep_nan(x, f32(clamp(rank_of(x), -1, 1)));
}

fn float_exp(x: f32) -> f32 {
    let inside = select(exp(clamp(x, -104.0, 88.72283)), 0.0, rank_of(x) < rank_of(-104.0));
    return keep_nan(x, select(inside, float_of(0x7f800000u), rank_of(x) > rank_of(88.72283)));
}

fn float_expm1(x: f32) -> f32 {
    let series = x * (1.0 + x * (0.5 + x * (0.16666667 + x * (0.041666668 + x * 0.008333334))));
    return select(float_exp(x) - 1.0, series, size_bits(x) < size_bits(0.125));
}

fn float_log(x: f32) -> f32 {
    let parts = float_parts(x);
    let whole = log(f32(parts.x) * 0x1p-23f) + f32(parts.y + 23) * 0.6931472;
    // Near 1, the hardware's error is absolute.
    let s = (x - 1.0) / (x + 1.0);
    let series = s * (2.0 + s * s * (0.6666667 + s * s * (0.4 + s * s * 0.2857143)));
    let plain = select(whole, series, abs(x - 1.0) < 0.25);
    let special = select(x, float_of(0xff800000u), size_bits(x) == 0u);
    return select(select(special, plain, is_plain(x)), float_of(0x7fc00000u), rank_of(x) < 0);
}

fn float_tanh(x: f32) -> f32 {
    let less = float_expm1(-2.0 * float_min(abs(x), 20.0));
    return keep_nan(x, float_of(size_bits(less / (less + 2.0)) | sign_bit(x)));
}

fn float_sigmoid(x: f32) -> f32 {
    let small = float_exp(-abs(x));
    return keep_nan(x, select(1.0, small, rank_of(x) < 0) / (1.0 + small));
}

// Formula 7.1.26 of Abramowitz and Stegun, and the Taylor series near zero.
fn float_erf(x: f32) -> f32 {
    let a = float_min(abs(x), 6.0);
    let t = 1.0 / (1.0 + 0.3275911 * a);
    let tail = 1.421413741 + t * (-1.453152027 + t * 1.061405429);
    let far = 1.0 - t * (0.254829592 + t * (-0.284496736 + t * tail)) * exp(-a * a);
    let near = a * (1.1283792 + a * a * (-0.37612639 + a * a * 0.11283792));
    return keep_nan(x, float_of(size_bits(select(far, near, a < 0.125)) | sign_bit(x)));
}

// The sine of |x| plus some quarter turns. The hardware's may be wrong from the 11th bit on.
// The turns are counted in 64 bits, from the digits of 1 / 2π that the exponent selects.
fn turned_sine(x: f32, quarters: u32) -> f32 {
    var digits = array(
        0u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u, 0x7d4d3770u, 0x36d8a566u, 0x4f10e410u
    );
    let parts = float_parts(x);
    let first = u32(clamp(parts.y + 32, 0, 159));
    let word = first >> 5u;
    let high = wide_shift_left(vec2(digits[word + 1u], digits[word]), first & 31u).y;
    let low = wide_shift_left(vec2(digits[word + 2u], digits[word + 1u]), first & 31u).y;
    let turn = wide_mul(vec2(low, high), vec2(u32(parts.x), 0u));
    let rest = wide_shift_left(turn, 2u);
    let is_small = size_bits(x) < size_bits(0.75);
    let reduced = (f32(i32(rest.y)) + f32(rest.x) * 0x1p-32f) * (1.5707964 * 0x1p-32f);
    let r = select(reduced, abs(x), is_small);
    let quarter = select((turn.y + 0x20000000u) >> 30u, 0u, is_small) + quarters;
    let s = r * r;
    let sine = r * (1.0 + s * (-0.16666667 + s * (0.008333334 + s * (-1.984127e-4 + s * 2.75e-6))));
    let cosine = 1.0 + s * (-0.5 + s * (0.041666668 + s * (-0.0013888889 + s * 2.47e-5)));
    let size = select(sine, cosine, (quarter & 1u) != 0u);
    return select(select(size, -size, (quarter & 2u) != 0u), float_of(0x7fc00000u), parts.y > 104);
}

fn float_sin(x: f32) -> f32 {
    return turned_sine(x, sign_bit(x) >> 30u);
}

fn float_cos(x: f32) -> f32 {
    return turned_sine(x, 1u);
}

fn float_pow(x: f32, y: f32) -> f32 {
    let is_whole = (size_bits(y) >= 0x4b000000u) | (trunc(y) == y);
    let is_odd = is_whole & (size_bits(y) < 0x4b800000u) & (trunc(y * 0.5) != y * 0.5);
    let power = float_exp(exact_mul(y, float_log(abs(x))));
    let size = select(power, 1.0, (size_bits(x) == 0x3f800000u) & !is_nan(y));
    let result = float_of(bitcast<u32>(size) | select(0u, sign_bit(x), is_odd));
    let is_complex = is_plain(x) & (rank_of(x) < 0) & !is_whole;
    let is_one = (size_bits(y) == 0u) | (bitcast<u32>(x) == 0x3f800000u);
    return select(select(result, float_of(0x7fc00000u), is_complex), 1.0, is_one);
}

// A score's share before normalizing, with no arithmetic on a score of minus infinity.
fn softmax_weight(score: f32, peak: f32) -> f32 {
    return select(float_exp(score - peak), 0.0, bitcast<u32>(score) == 0xff800000u);
}
