"""What a machine can tell about its own chips."""

from tpunb.cluster.detect import machine


def test_chips_are_counted_as_ray_counts_them(tmp_path):
    for group, vendor in enumerate(["0x1ae0", "0x1ae0", "0x10de"]):
        (device := tmp_path / f"sys/kernel/iommu_groups/{group}/devices/0").mkdir(parents=True)
        (device / "vendor").write_text(vendor + "\n")
        (tmp_path / "dev/vfio").mkdir(parents=True, exist_ok=True)
        (tmp_path / f"dev/vfio/{group}").touch()
    assert len(machine.chip_paths(str(tmp_path))) == 2
