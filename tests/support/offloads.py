"""Functions that offload a model, by name. Each takes the model, the device and a directory for offloading to disk."""

from accelerate import cpu_offload, cpu_offload_with_hook
from diffusers.hooks import apply_group_offloading

OFFLOADS = {
    "model": lambda model, device, directory: cpu_offload_with_hook(model, device),
    "sequential": lambda model, device, directory: cpu_offload(model, device),
    "leaves": lambda model, device, directory: apply_group_offloading(
        model, device, offload_type="leaf_level", offload_to_disk_path=directory
    ),
    # Offloading to disk leaves uninitialized weights in memory, so a test on a CPU also detects a block that was not
    # loaded.
    **{
        f"groups-of-{size}": lambda model, device, directory, size=size: apply_group_offloading(
            model, device, num_blocks_per_group=size, offload_to_disk_path=directory
        )
        for size in (1, 3)
    },
}
