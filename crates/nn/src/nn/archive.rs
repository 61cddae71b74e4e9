//! The tensors in PyTorch's and NumPy's archives. A pickle is read as data: nothing that it names is ever called.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use pytorch_reader::PytorchReader;
use tefra_tensor::internal::{NpyArray, narrow_f64};
use tefra_tensor::{DType, Device, Tensor};
use zip::ZipArchive;

/// Views and compression let tensors be larger than their file: by this factor, and this much more.
const MAX_GROWTH: u64 = 32;
const SLACK_BYTES: u64 = 64 << 20;

/// A tensor in an archive.
#[derive(Debug)]
pub(super) enum Member {
    Torch(pytorch_reader::Tensor),
    Numpy(NpyArray),
}

/// Whether a file that starts so is a zip archive, or a pickle as `torch.save` wrote before PyTorch 1.6.
pub(super) fn is_archive(start: &[u8]) -> bool {
    matches!(start, [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] | [0x80, 2, 0x8a, 10, 0x6c, 0xfc, ..])
}

/// The members by name. Those of nested dictionaries are joined with dots, and what is no tensor is left out of a pickle.
pub(super) fn members(path: &Path, file: &File) -> Result<BTreeMap<String, Member>, String> {
    let size = file.metadata().map_err(|cause| cause.to_string())?.len();
    let limit = MAX_GROWTH * size + SLACK_BYTES;
    let check = |total: u64| match total <= limit {
        true => Ok(()),
        false => Err(format!("its contents would take {total} bytes, and the limit for a file of {size} is {limit}")),
    };
    if let Ok(mut archive) = ZipArchive::new(file) {
        let sizes = (0..archive.len()).map(|number| archive.by_index_raw(number).map_or(0, |member| member.size()));
        check(sizes.fold(0, u64::saturating_add))?;
        if archive.file_names().all(|name| name.is_ok_and(|name| name.ends_with(".npy"))) {
            return (0..archive.len()).map(|number| numpy_member(&mut archive, number)).collect();
        }
    }
    let reader = PytorchReader::new(path)
        .map_err(|cause| format!("it is no whole file of torch.save or numpy.savez: {cause}"))?;
    check(reader.tensors().values().map(|tensor| tensor.byte_len() as u64).fold(0, u64::saturating_add))?;
    if reader.is_empty() {
        return Err("it holds no tensors with names; save a state_dict".into());
    }
    Ok(reader.into_tensors().into_iter().map(|(name, tensor)| (name, Member::Torch(tensor))).collect())
}

fn numpy_member(archive: &mut ZipArchive<&File>, number: usize) -> Result<(String, Member), String> {
    let member = archive.by_index(number).map_err(|cause| cause.to_string())?;
    let name = member.name().map_err(|cause| cause.to_string())?.strip_suffix(".npy").unwrap_or_default().to_owned();
    let (size, mut bytes) = (member.size(), Vec::new());
    // Asking for one byte more makes the reader reach the end, where it compares the checksum.
    let read = member.take(size + 1).read_to_end(&mut bytes).map_err(|cause| cause.to_string());
    let array =
        read.and_then(|_| NpyArray::from_bytes(bytes)).map_err(|cause| format!("the array {name:?}: {cause}"))?;
    Ok((name, Member::Numpy(array)))
}

impl Member {
    /// Its dtype, in which `f64` has become `f32`, and its shape.
    pub(super) fn spec(&self) -> Result<(DType, Vec<usize>), String> {
        match self {
            Self::Torch(tensor) => {
                let name = format!("{:?}", tensor.dtype()).to_lowercase();
                let dtype = DType::ALL.iter().copied().find(|dtype| dtype.name() == name);
                Ok((dtype.unwrap_or(DType::F32), tensor.shape().into()))
            }
            Self::Numpy(array) => array.spec(),
        }
    }

    #[track_caller]
    pub(super) fn read(&self, device: &Device) -> Result<Tensor, String> {
        match self {
            Self::Torch(tensor) => {
                let (bytes, (dtype, shape)) = (tensor.read().map_err(|cause| cause.to_string())?, self.spec()?);
                let bytes = if tensor.dtype() == pytorch_reader::DType::F64 { narrow_f64(&bytes) } else { bytes };
                Ok(Tensor::from_bytes(&bytes, dtype, shape, device))
            }
            Self::Numpy(array) => array.narrowed(device),
        }
    }
}
