import json
from dataclasses import asdict
from pathlib import Path

import pytest

from s2fast.cli.records import describe_differences
from s2fast.options import Options

OLD_RECORD_PATH = Path(__file__).parent.parent / "data/generate-0.2.0/0001-book-seed0.json"


@pytest.mark.parametrize(
    ("device", "preset", "new_options", "expected"),
    [
        ("cuda:0", "fast", {}, "quantization, attention_density"),
        ("cuda:0", "fast", {"quantization": "none", "attention_density": 1}, ""),
        ("cuda:0", "exact", {}, ""),
        ("cpu", "fast", {}, ""),
    ],
)
def test_a_gpu_preset_from_before_release_0_7_differs_from_the_current_preset(device, preset, new_options, expected):
    record = json.loads(OLD_RECORD_PATH.read_bytes()) | {"device": device, "fingerprint": "0"}
    old_options = asdict(Options(preset=preset))
    del old_options["quantization"], old_options["attention_density"]
    new_record = record | {"model_sha256": "1", "options": asdict(Options(preset=preset, **new_options))}
    assert describe_differences(record | {"options": old_options}, new_record) == expected
