//! Whether the machine has an NVIDIA GPU, whatever the state of its driver.

use std::{env, fs, path::Path};

const NVIDIA: &str = "0x10de";
/// The start of the PCI class of a display controller, as opposed to a card's audio or a bridge.
const DISPLAY: &str = "0x03";

/// Whether the user has said that this process is to see no GPU.
pub fn are_gpus_hidden() -> bool {
    env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|list| matches!(list.trim(), "" | "-1"))
}

/// The address of an NVIDIA GPU on the PCI bus.
pub fn gpu_on_the_bus() -> Option<String> {
    gpu_among(Path::new("/sys/bus/pci/devices"))
}

fn gpu_among(devices: &Path) -> Option<String> {
    let mut entries = fs::read_dir(devices).ok()?.flatten();
    let gpu = entries.find(|device| {
        let read = |name: &str| fs::read_to_string(device.path().join(name)).unwrap_or_default();
        read("vendor").trim() == NVIDIA && read("class").starts_with(DISPLAY)
    })?;
    Some(gpu.file_name().to_string_lossy().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_display_controller_of_nvidias_counts() {
        let bus = tempfile::tempdir().unwrap();
        let found_with = |address: &str, vendor: &str, class: &str| {
            let device = bus.path().join(address);
            fs::create_dir(&device).unwrap();
            fs::write(device.join("vendor"), format!("{vendor}\n")).unwrap();
            fs::write(device.join("class"), format!("{class}\n")).unwrap();
            gpu_among(bus.path())
        };
        assert_eq!(found_with("0000:02:00.0", "0x1a03", "0x030000"), None);
        assert_eq!(found_with("0000:17:00.1", "0x10de", "0x040300"), None);
        assert_eq!(found_with("0000:17:00.0", "0x10de", "0x030200").unwrap(), "0000:17:00.0");
    }
}
