// Integers of 64 bits as (low word, high word), and requantization with them.

fn widen(x: i32) -> vec2<u32> {
    return vec2(u32(x), u32(x >> 31u));
}

fn wide_add(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    let low = a.x + b.x;
    return vec2(low, a.y + b.y + u32(low < a.x));
}

fn wide_sub(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    return vec2(a.x - b.x, a.y - b.y - u32(a.x < b.x));
}

fn unsigned_product(a: u32, b: u32) -> vec2<u32> {
    let low = (a & 0xffffu) * (b & 0xffffu);
    let middle = (a >> 16u) * (b & 0xffffu) + (low >> 16u);
    let other = (a & 0xffffu) * (b >> 16u) + (middle & 0xffffu);
    return vec2(a * b, (a >> 16u) * (b >> 16u) + (middle >> 16u) + (other >> 16u));
}

fn signed_product(a: i32, b: i32) -> vec2<u32> {
    let whole = unsigned_product(u32(a), u32(b));
    return vec2(whole.x, whole.y - u32((a >> 31u) & b) - u32((b >> 31u) & a));
}

fn wide_mul(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    let low = unsigned_product(a.x, b.x);
    return vec2(low.x, low.y + a.x * b.y + a.y * b.x);
}

fn wide_below(a: vec2<u32>, b: vec2<u32>) -> bool {
    return (a.y < b.y) | ((a.y == b.y) & (a.x < b.x));
}

fn wide_less(a: vec2<u32>, b: vec2<u32>) -> bool {
    return (i32(a.y) < i32(b.y)) | ((a.y == b.y) & (a.x < b.x));
}

fn wide_shift_left(a: vec2<u32>, count: u32) -> vec2<u32> {
    let n = count & 31u;
    let carried = (a.x >> 1u) >> (31u - n);
    return select(vec2(a.x << n, (a.y << n) | carried), vec2(0u, a.x << n), count >= 32u);
}

fn wide_shift_right(a: vec2<u32>, count: u32) -> vec2<u32> {
    let n = count & 31u;
    let carried = (a.y << 1u) << (31u - n);
    return select(vec2((a.x >> n) | carried, a.y >> n), vec2(a.y >> n, 0u), count >= 32u);
}

fn wide_shift_signed(a: vec2<u32>, count: u32) -> vec2<u32> {
    let signs = vec2(u32(i32(a.y) >> 31u));
    return wide_shift_right(a ^ signs, count) ^ signs;
}

fn wide_leading_zeros(a: vec2<u32>) -> u32 {
    return select(countLeadingZeros(a.y), 32u + countLeadingZeros(a.x), a.y == 0u);
}

fn quotient(a: u32, b: u32) -> u32 {
    return select(a / max(b, 1u), 0u, b == 0u);
}

fn wide_quotient(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    if all(b == vec2(0u)) {
        return b;
    }
    if (a.y | b.y) == 0u {
        return vec2(a.x / b.x, 0u);
    }
    var rest = a;
    var result = vec2(0u);
    for (var bit = i32(wide_leading_zeros(b)); bit >= 0; bit--) {
        let part = wide_shift_left(b, u32(bit));
        if !wide_below(rest, part) {
            rest = wide_sub(rest, part);
            result |= wide_shift_left(vec2(1u, 0u), u32(bit));
        }
    }
    return result;
}

fn saturate_to_word(a: vec2<u32>) -> i32 {
    let limit = (i32(a.y) >> 31u) ^ 0x7fffffff;
    return select(limit, i32(a.x), i32(a.y) == (i32(a.x) >> 31u));
}

fn round_once(product: vec2<u32>, shift: i32) -> vec2<u32> {
    let half = wide_shift_right(wide_shift_left(vec2(1u, 0u), u32(shift)), 1u);
    return wide_shift_signed(wide_add(product, half), u32(shift));
}

fn round_as_tosa(x: i32, multiplier: i32, shift: i32) -> vec2<u32> {
    let nudge = select(0, select(0x40000000, -0x40000000, x < 0), shift > 31);
    return round_once(wide_add(signed_product(x, multiplier), widen(nudge)), shift);
}

fn round_twice(x: i32, multiplier: i32, shift: i32) -> i32 {
    let raised = i32(u32(x) << u32(max(31 - shift, 0)));
    let product = wide_add(signed_product(raised, multiplier), vec2(0x40000000u, 0u));
    let doubled = i32((product.y << 1u) | (product.x >> 31u));
    let high = select(doubled, 0x7fffffff, product.y == 0x40000000u);
    let right = u32(max(shift - 31, 0));
    let signs = u32(high >> 31u);
    let size = (((u32(high) ^ signs) - signs) + ((1u << right) >> 1u)) >> right;
    return i32((size ^ signs) - signs);
}

// `x` times a float64, rounded to a float64 and then to a whole number, which saturates at 2**19
// or more. The first rounding matters only where it lifts the product onto a half, and a half has
// an even mantissa, so adding half a unit in the last place does the same.
fn round_real(x: i32, multiplier: vec2<u32>) -> i32 {
    let field = i32((multiplier.y >> 20u) & 0x7ffu);
    let fraction = multiplier.y & 0xfffffu;
    let size = select(u32(x), 0u - u32(x), x < 0);
    let low = unsigned_product(size, multiplier.x);
    var top = wide_add(unsigned_product(size, fraction | 0x100000u), vec2(low.y, 0u));
    let spare = 42 - i32(wide_leading_zeros(top));
    let half_unit = select(0u, 1u << (u32(spare) & 31u), spare >= 0);
    top = wide_add(top, vec2(u32(low.x + half_unit < low.x), 0u));
    let halves = wide_shift_right(top, u32(clamp(1042 - field, 0, 63)));
    let whole = i32((select(min(halves.x, 0x40000000u), 0x40000000u, halves.y != 0u) + 1u) >> 1u);
    let is_undefined = (field == 0x7ff) & ((fraction | multiplier.x) != 0u);
    return select(select(whole, -whole, (x ^ i32(multiplier.y)) < 0), 0, is_undefined);
}
