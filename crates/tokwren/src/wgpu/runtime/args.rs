//! How a shader is given its `args`: the layouts of its tensors, and then its arguments.
//!
//! A short dispatch spends much of its time waiting for these, a cache line after another. So they are packed as words,
//! without those that a variant knows. As many of the last words as may be are immediates, which travel with the
//! dispatch, and a uniform buffer has any before them.

use super::{
    binding::BoundTensor,
    kernel::Kernel,
    sizes::WORD,
    tensor::{Elements, Form},
    variant::Variant,
};

/// The binding of the uniform buffer, if there is one.
pub const BUFFER_BINDING: u32 = 0;
/// The axes whose strides a shader can ask for.
pub const LAYOUT_AXES: usize = 4;

/// Where a tensor lies in its binding. It is the `Layout` of `common.wgsl`.
#[derive(Clone, Copy, Default)]
pub struct Layout {
    pub strides: [u32; LAYOUT_AXES],
    pub offset: u32,
    pub last_word: u32,
}

/// The strides, the offset and the last word.
const LAYOUT_WORDS: usize = LAYOUT_AXES + 2;

impl Layout {
    fn words(self) -> impl Iterator<Item = u32> {
        self.strides.into_iter().chain([self.offset, self.last_word])
    }
}

/// For each word of a layout, what it is taken to be if it is not passed.
fn known_words(form: &Form) -> [Option<u32>; LAYOUT_WORDS] {
    if form.elements == Elements::Nothing {
        return [Some(0); LAYOUT_WORDS];
    }
    let [first, second, third, fourth] = std::array::from_fn(|axis| {
        let is_unit = form.has_unit_stride && axis + 1 == form.axes;
        (is_unit || axis >= form.axes).then_some(u32::from(is_unit))
    });
    let clamps_reads = form.elements == Elements::Words && !form.is_output;
    [first, second, third, fourth, None, (!clamps_reads).then_some(0)]
}

/// The words that are passed.
#[derive(Clone)]
pub struct Args {
    words: Vec<u32>,
    /// How many of them are in the buffer.
    buffered: usize,
}

impl Args {
    pub fn new(variant: &Variant, kernel: &Kernel, tensors: &[BoundTensor]) -> Self {
        let mut words = Vec::new();
        for tensor in tensors {
            let all = tensor.layout.words().zip(known_words(&tensor.form));
            words.extend(all.filter(|(_, known)| known.is_none()).map(|(word, _)| word));
        }
        words.extend(kernel.args.iter().map(|(_, argument)| argument.bits));
        Self { words, buffered: Split::of(variant).buffered }
    }

    pub fn set_last(&mut self, word: u32) {
        self.words.pop();
        self.words.push(word);
    }

    pub fn buffered(&self) -> &[u8] {
        bytemuck::cast_slice(&self.words[..self.buffered])
    }

    pub fn immediate(&self) -> &[u8] {
        bytemuck::cast_slice(&self.words[self.buffered..])
    }
}

/// How many words go each way.
#[derive(Clone, Copy)]
pub struct Split {
    pub buffered: usize,
    immediate: usize,
}

impl Split {
    pub fn of(variant: &Variant) -> Self {
        let of_layouts = variant.tensors.iter().flat_map(known_words).filter(Option::is_none).count();
        let words = of_layouts + variant.args.len();
        let immediate = words.min(variant.most_immediate_bytes / WORD);
        Self { buffered: words - immediate, immediate }
    }

    pub fn immediate_bytes(self) -> usize {
        self.immediate * WORD
    }

    /// What a shader calls each word, in order.
    fn names(self) -> impl Iterator<Item = String> {
        let buffered = (0..self.buffered).map(|word| format!("buffered_args.word_{word}"));
        buffered.chain((0..self.immediate).map(|word| format!("immediate_args.word_{word}")))
    }
}

/// The WGSL of the type `Args`, of the variables that have its words, and of `given_args`, which puts them together.
pub fn declare(variant: &Variant) -> String {
    let split = Split::of(variant);
    let mut names = split.names();
    let mut next_word = || names.next().expect("the split has counted every word");
    let mut fields = String::new();
    let mut values = String::new();
    for form in &variant.tensors {
        let words = known_words(form).map(|known| known.map_or_else(&mut next_word, |word| format!("{word}u")));
        let (strides, rest) = words.split_at(LAYOUT_AXES);
        fields += &format!("  {}: Layout,\n", form.name);
        values += &format!("    Layout(vec4({}), {}),\n", strides.join(", "), rest.join(", "));
    }
    for field in &variant.args {
        fields += &format!("  {}: {},\n", field.name, field.wgsl_type);
        values += &format!("    bitcast<{}>({}),\n", field.wgsl_type, next_word());
    }

    let uniform = format!("@group(0) @binding({BUFFER_BINDING}) var<uniform>");
    [
        format!("\nstruct Args {{\n{fields}}}\n"),
        declare_words(&uniform, "buffered_args", "BufferedArgs", split.buffered),
        declare_words("var<immediate>", "immediate_args", "ImmediateArgs", split.immediate),
        format!("\nfn given_args() -> Args {{\n  return Args(\n{values}  );\n}}\n"),
    ]
    .concat()
}

fn declare_words(keywords: &str, name: &str, type_name: &str, words: usize) -> String {
    if words == 0 {
        return String::new();
    }
    let fields: Vec<_> = (0..words).map(|word| format!("word_{word}: u32")).collect();
    format!("\nstruct {type_name} {{ {} }}\n{keywords} {name}: {type_name};\n", fields.join(", "))
}
