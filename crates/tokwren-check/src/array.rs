//! Arrays on the host. Their 8-bit floats are worked out from the formats' definitions, apart from the library's code.

use std::sync::{Arc, LazyLock};

use fastrand::Rng;
use half::{bf16, f16};
use tokwren::DType;

/// Large random arrays repeat after this many values, a prime, so that they are quick to make and to upload.
const PERIOD: usize = 1_000_003;

/// A row-major array, whose stored values repeat if there are fewer than its shape has.
#[derive(Clone)]
pub struct Array {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub bytes: Arc<Vec<u8>>,
}

pub const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

pub fn normal(rng: &mut Rng) -> f64 {
    (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (std::f64::consts::TAU * rng.f64()).cos()
}

/// The values of the codes 0 to 127, which ascend.
fn float8_magnitudes(dtype: DType) -> &'static [f64] {
    fn table(mantissa_bits: i32, bias: i32, special: fn(i32) -> Option<f64>) -> Vec<f64> {
        let finite = |code: i32| {
            let (exponent, fraction) =
                (code >> mantissa_bits, f64::from(code % (1 << mantissa_bits)) / 2f64.powi(mantissa_bits));
            if exponent == 0 { fraction * 2f64.powi(1 - bias) } else { (1.0 + fraction) * 2f64.powi(exponent - bias) }
        };
        (0..128).map(|code| special(code).unwrap_or_else(|| finite(code))).collect()
    }
    static E4M3: LazyLock<Vec<f64>> = LazyLock::new(|| table(3, 7, |code| (code == 127).then_some(f64::NAN)));
    static E5M2: LazyLock<Vec<f64>> = LazyLock::new(|| {
        table(2, 15, |code| (code >= 124).then_some(if code == 124 { f64::INFINITY } else { f64::NAN }))
    });
    if dtype == DType::E4M3 { &E4M3 } else { &E5M2 }
}

/// The nearest finite code, and the even one of two.
fn encode_float8(dtype: DType, value: f64) -> u8 {
    let table = float8_magnitudes(dtype);
    let finite = &table[..table.partition_point(|magnitude| magnitude.is_finite())];
    let above = finite.partition_point(|&magnitude| magnitude < value.abs()).clamp(1, finite.len() - 1);
    let middle = (finite[above - 1] + finite[above]) / 2.0;
    let code = if value.abs() > middle || (value.abs() == middle && above % 2 == 0) { above } else { above - 1 };
    if value.is_nan() { 127 } else { code as u8 | u8::from(value.is_sign_negative()) << 7 }
}

fn encode(dtype: DType, value: f64, bytes: &mut Vec<u8>) {
    match dtype {
        DType::F32 => bytes.extend((value as f32).to_le_bytes()),
        DType::F16 => bytes.extend(f16::from_f32(value as f32).to_le_bytes()),
        DType::BF16 => bytes.extend(bf16::from_f32(value as f32).to_le_bytes()),
        DType::I32 => bytes.extend((value as i32).to_le_bytes()),
        DType::U64 => bytes.extend((value as u64).to_le_bytes()),
        _ => bytes.push(encode_float8(dtype, value)),
    }
}

fn decode(dtype: DType, bytes: &[u8]) -> f64 {
    use bytemuck::pod_read_unaligned as read;
    match dtype {
        DType::F32 => read::<f32>(bytes).into(),
        DType::F16 => read::<f16>(bytes).to_f64(),
        DType::BF16 => read::<bf16>(bytes).to_f32().into(),
        DType::I32 => read::<i32>(bytes).into(),
        DType::U64 => read::<u64>(bytes) as f64,
        _ => float8_magnitudes(dtype)[usize::from(bytes[0] & 127)] * if bytes[0] < 128 { 1.0 } else { -1.0 },
    }
}

/// `value` as `dtype` stores it.
pub fn rounded(dtype: DType, value: f64) -> f64 {
    Array::filled(dtype, &[1], value).get(0)
}

impl Array {
    /// `values`, rounded to `dtype`, and repeated as far as `shape` needs.
    pub fn new(dtype: DType, shape: &[usize], values: impl IntoIterator<Item = f64>) -> Self {
        let mut bytes = Vec::new();
        values.into_iter().take(shape.iter().product()).for_each(|value| encode(dtype, value, &mut bytes));
        Self { dtype, shape: shape.to_vec(), bytes: Arc::new(bytes) }
    }

    pub fn from_fn(dtype: DType, shape: &[usize], value: impl FnMut(usize) -> f64) -> Self {
        Self::new(dtype, shape, (0..).map(value))
    }

    pub fn filled(dtype: DType, shape: &[usize], value: f64) -> Self {
        Self::new(dtype, shape, [value])
    }

    /// All bits set: NaN in every float dtype, and −1 as an id.
    pub fn poisoned(dtype: DType, shape: &[usize]) -> Self {
        Self { dtype, shape: shape.to_vec(), bytes: Arc::new(vec![0xff; dtype.size()]) }
    }

    pub fn normal(rng: &mut Rng, dtype: DType, shape: &[usize], spread: f64) -> Self {
        Self::new(dtype, shape, (0..PERIOD).map(|_| spread * normal(rng)))
    }

    pub fn ints(values: &[i32]) -> Self {
        Self::new(DType::I32, &[values.len()], values.iter().map(|&value| value.into()))
    }

    pub fn reshaped(self, shape: &[usize]) -> Self {
        Self { shape: shape.to_vec(), ..self }
    }

    /// The same shape and dtype, with `change` of each flat index and value.
    pub fn map(&self, mut change: impl FnMut(usize, f64) -> f64) -> Self {
        Self::from_fn(self.dtype, &self.shape, |index| change(index, self.get(index)))
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The length of the last axis.
    pub fn width(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }

    pub fn stored(&self, index: usize) -> &[u8] {
        &self.bytes[index * self.dtype.size() % self.bytes.len()..][..self.dtype.size()]
    }

    pub fn get(&self, index: usize) -> f64 {
        decode(self.dtype, self.stored(index))
    }

    pub fn int(&self, index: usize) -> i64 {
        self.get(index) as i64
    }

    /// A row along the last axis, by its number among all rows.
    pub fn row(&self, row: usize) -> Vec<f64> {
        (row * self.width()..(row + 1) * self.width()).map(|index| self.get(index)).collect()
    }
}
