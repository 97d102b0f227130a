//! Choosing a card, and refusing one that this build cannot use.

use std::fmt;

use cudarc::driver::{
    DriverError, result,
    sys::{self, CUdevice_attribute, CUresult},
};

use super::Gpu;
use crate::spec::{BackendError, DeviceChoice};

const REBUILD: &str = "(see docs/cuda.md), or pass --device cpu";

/// A CUDA release or a compute capability.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Version(i32, i32);

impl Version {
    fn of_cuda(encoded: i32) -> Self {
        Self(encoded / 1000, encoded % 1000 / 10)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

const TOOLKIT: i32 = sys::CUDA_VERSION as i32;

/// Opens the chosen card. `Auto` gives `None` on a machine without one, but never hides a card that fails.
pub(crate) fn open(choice: DeviceChoice) -> Result<Option<Gpu>, BackendError> {
    let ordinal = match choice {
        DeviceChoice::Cpu => return Ok(None),
        DeviceChoice::Auto => 0,
        DeviceChoice::Cuda(ordinal) => ordinal,
    };
    // SAFETY: this only loads NVIDIA's library.
    if !unsafe { sys::is_culib_present() } {
        return Err(BackendError::Cuda(
            "the NVIDIA driver's library, libcuda.so.1, is missing; install the driver, start a container with \
             --gpus all, or pass --device cpu"
                .to_owned(),
        ));
    }
    let num_cards = count_cards().map_err(driver_failed)?;
    if num_cards == 0 && choice == DeviceChoice::Auto {
        return Ok(None);
    }
    check_ordinal(ordinal, num_cards).map_err(BackendError::Cuda)?;
    let (driver, name, capability) = inspect(ordinal).map_err(driver_failed)?;
    check_driver(driver, Version::of_cuda(TOOLKIT)).map_err(BackendError::Cuda)?;
    check_capability(&name, capability).map_err(BackendError::Cuda)?;
    // SAFETY: as above.
    if !unsafe { cudarc::cublas::sys::is_culib_present() } {
        return Err(BackendError::Cuda(format!(
            "cuBLAS is missing; put the folder of libcublas.so.{} on LD_LIBRARY_PATH {REBUILD}",
            Version::of_cuda(TOOLKIT).0
        )));
    }

    let description = format!("CUDA {ordinal}, {name}, compute capability {capability}");
    Gpu::open(ordinal, description).map(Some).map_err(|error| {
        BackendError::Cuda(format!(
            "cannot open the {name}: {error}; check with nvidia-smi that it has free memory, or pass --device cpu"
        ))
    })
}

fn driver_failed(error: DriverError) -> BackendError {
    BackendError::Cuda(format!(
        "the NVIDIA driver failed: {error}; check that nvidia-smi works (a driver update needs a restart), \
         or pass --device cpu"
    ))
}

fn count_cards() -> Result<usize, DriverError> {
    match result::init() {
        Ok(()) => Ok(result::device::get_count()? as usize),
        Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY)) => Ok(0),
        Err(error) => Err(error),
    }
}

/// The newest CUDA that the driver runs, the card's name, and its compute capability.
fn inspect(ordinal: usize) -> Result<(Version, String, Version), DriverError> {
    let card = result::device::get(ordinal as i32)?;
    let mut driver = 0;
    // SAFETY: `driver` is a place for the result, and `card` came from the driver.
    let capability = unsafe {
        sys::cuDriverGetVersion(&mut driver).result()?;
        Version(
            result::device::get_attribute(
                card,
                CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            )?,
            result::device::get_attribute(
                card,
                CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )?,
        )
    };
    Ok((Version::of_cuda(driver), result::device::get_name(card)?, capability))
}

fn check_ordinal(ordinal: usize, num_cards: usize) -> Result<(), String> {
    match num_cards {
        0 => Err(
            "no NVIDIA card is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES, start a container with \
                  --gpus all, or pass --device cpu"
                .to_owned(),
        ),
        _ if ordinal < num_cards => Ok(()),
        1 => Err(format!("there is no cuda:{ordinal}: one card is visible; pass --device cuda:0")),
        _ => Err(format!(
            "there is no cuda:{ordinal}: {num_cards} cards are visible; pass --device cuda:0 to cuda:{}",
            num_cards - 1
        )),
    }
}

/// The driver compiles our PTX, and refuses PTX from a newer toolkit even within a major release.
fn check_driver(driver: Version, toolkit: Version) -> Result<(), String> {
    if driver >= toolkit {
        return Ok(());
    }
    let or_rebuild = match driver {
        Version(12.., _) => format!(", build with a toolkit no newer than {driver}"),
        _ => String::new(),
    };
    Err(format!(
        "the NVIDIA driver is too old: it runs CUDA up to {driver}, and this Pavio was built with {toolkit}; \
         update the driver{or_rebuild} {REBUILD}"
    ))
}

/// The kernels are PTX for 8.0, which the driver compiles for any later card.
fn check_capability(name: &str, card: Version) -> Result<(), String> {
    if card >= Version(8, 0) {
        return Ok(());
    }
    Err(format!(
        "the {name} has compute capability {card}, and Pavio needs 8.0 or more (an A100, an RTX 30 or later); \
         pass --device cpu"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_driver_must_be_as_new_as_the_toolkit() {
        let check = |driver, toolkit| check_driver(Version::of_cuda(driver), Version::of_cuda(toolkit));
        assert_eq!((check(12040, 12040), check(13000, 12090)), (Ok(()), Ok(())));
        let message = check(12040, 12080).unwrap_err();
        assert!(message.contains("up to 12.4") && message.contains("no newer than 12.4"), "{message}");
        let message = check(11080, 13000).unwrap_err();
        assert!(message.contains("built with 13.0") && !message.contains("toolkit"), "{message}");
    }

    #[test]
    fn one_build_takes_every_card_from_8_0() {
        let check = |card: i32| check_capability("card", Version(card / 10, card % 10));
        assert!([80, 86, 89, 90, 100, 120].into_iter().all(|card| check(card).is_ok()));
        assert!(check(75).unwrap_err().contains("needs 8.0"));
    }

    #[test]
    fn a_missing_card_names_those_there_are() {
        assert_eq!(check_ordinal(3, 4), Ok(()));
        assert!(check_ordinal(4, 4).unwrap_err().contains("cuda:0 to cuda:3"));
        assert!(check_ordinal(0, 0).unwrap_err().contains("--gpus all"));
    }
}
