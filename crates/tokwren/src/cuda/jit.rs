//! Kernels are compiled on first use, and kept on disk. The cache is disposable: an entry that is damaged, or cannot be
//! written, only costs a compilation.

use std::{
    borrow::Cow,
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    io::{self, Write},
    path::Path,
};

use super::{
    device::Device,
    launch::{Constant, Kernel},
    nvrtc::{Nvrtc, cache_folder},
    sources::SOURCES,
};
use crate::{Error, Result};

/// A file from the folder `TOKWREN_CUDA_SOURCES` if that is set, and the built-in one if not.
fn source(name: &str) -> io::Result<Cow<'static, str>> {
    match std::env::var_os("TOKWREN_CUDA_SOURCES") {
        Some(folder) => fs::read_to_string(Path::new(&folder).join(name)).map(Cow::from),
        None => {
            SOURCES.iter().find(|file| file.0 == name).map(|file| file.1.into()).ok_or(io::ErrorKind::NotFound.into())
        }
    }
}

/// A kernel's file and all that it includes, so that an edit recompiles only the kernels that it touches.
fn sources_of(kernel: &str) -> Result<Vec<(String, Cow<'static, str>)>, String> {
    let (mut files, mut wanted) = (Vec::<(String, Cow<str>)>::new(), vec![format!("{kernel}.cu")]);
    while let Some(name) = wanted.pop() {
        if files.iter().all(|file| file.0 != name) {
            let text = source(&name).map_err(|error| format!("cannot read {name}: {error}"))?;
            wanted.extend(
                text.lines().filter_map(|line| Some(line.strip_prefix("#include \"")?.split_once('"')?.0.to_owned())),
            );
            files.push((name, text));
        }
    }
    Ok(files)
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// An entry is its image and then a hash of it, which disassemblers ignore.
fn read_entry(path: &Path) -> Option<Vec<u8>> {
    let bytes = fs::read(path).ok()?;
    let (image, checksum) = bytes.split_last_chunk()?;
    (hash(image) == u64::from_le_bytes(*checksum)).then(|| image.to_vec())
}

fn write_entry(path: &Path, image: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    // The rename is atomic, so processes that start together never see half an entry. The file has ordinary
    // permissions, unlike a temporary one, so that a cache filled by one user serves the others.
    let mut file = tempfile::Builder::new().make_in(folder, |path| fs::File::create_new(path))?;
    file.write_all(&[image, &hash(image).to_le_bytes()].concat())?;
    file.persist(path).map(drop).map_err(|error| error.error)
}

/// The cubin or PTX of a kernel.
pub(super) fn image(nvrtc: Nvrtc, device: &Device, kernel: &Kernel) -> Result<Vec<u8>> {
    let failed = |log| Error::Compile { kernel: format!("{kernel} for {}", device.target()), log };
    let files = sources_of(kernel.name).map_err(failed)?;
    let files: Vec<_> = files.iter().map(|(name, text)| (name.as_str(), text.as_ref())).collect();
    let mut options = vec![format!("-arch={}", device.target()), "-std=c++20".into(), "-default-device".into()];
    let mut types = String::from("-DTYPES=");
    for (name, value) in &kernel.constants {
        match value {
            Constant::Number(number) => options.push(format!("-D{name}={number}")),
            Constant::Type(dtype) => types += &format!("using {name} = {dtype};"),
        }
    }
    options.push(types);

    let extension = if device.ptx { "ptx" } else { "cubin" };
    let name = format!("{}-{:016x}.{extension}", kernel.name, hash((nvrtc.version, &files, &options)));
    let path = cache_folder().map(|folder| folder.join("kernels").join(name));
    if let Some(image) = path.as_deref().and_then(read_entry) {
        return Ok(image);
    }
    let image = nvrtc.compile(&files, &options, device.ptx).map_err(failed)?;
    path.map(|path| write_entry(&path, &image));
    Ok(image)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_entry_is_a_miss_and_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let (path, image) = (folder.path().join("kernels/entry"), b"the image of a kernel");
        write_entry(&path, image).unwrap();
        let whole = fs::read(&path).unwrap();
        let flipped = [&[whole[0] ^ 1], &whole[1..]].concat();
        for damaged in [&[], &whole[..whole.len() - 1], &flipped] {
            fs::write(&path, damaged).unwrap();
            assert_eq!(read_entry(&path), None);
            write_entry(&path, image).unwrap();
            assert_eq!(read_entry(&path).unwrap(), image);
        }
    }

    #[test]
    fn an_entry_is_as_readable_as_any_new_file() {
        let folder = tempfile::tempdir().unwrap();
        let [entry, plain] = ["entry", "plain"].map(|name| folder.path().join(name));
        write_entry(&entry, b"image").unwrap();
        fs::write(&plain, b"").unwrap();
        assert_eq!(entry.metadata().unwrap().permissions(), plain.metadata().unwrap().permissions());
    }

    #[test]
    fn every_built_in_source_belongs_to_a_kernel() {
        let kernels = SOURCES.iter().filter_map(|file| file.0.strip_suffix(".cu"));
        let used: Vec<_> = kernels.flat_map(|kernel| sources_of(kernel).unwrap()).map(|file| file.0).collect();
        for (name, _) in SOURCES {
            assert!(used.iter().any(|used| used == name), "nothing includes {name}");
        }
    }
}
