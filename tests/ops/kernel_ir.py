"""Static checks on a compiled Triton kernel: 32-bit pointer offsets in its IR, and register spills in its SASS."""

import re
import subprocess
import tempfile
from collections import defaultdict

import triton

VALUE = r"%[\w.$-]+(?:#\d+)?"
RUNTIME_INPUT = "runtime input"  # the pseudo-operand of arguments, program ids, loads and loop counters


def parse_dataflow(ttir):
    """Return the operands of each SSA value, and the line that defines it, as two dicts."""
    operands, definitions, regions = defaultdict(set), {}, []
    for line in ttir.splitlines():
        line = line.strip()
        assigned, _, expression = line.partition(" = ") if line.startswith("%") else ("", "", line)
        results = re.findall(VALUE, assigned)
        if result_count := re.search(r":(\d+)$", assigned):
            results = [f"{results[0]}#{index}" for index in range(int(result_count[1]))]
        values = re.findall(VALUE, expression)
        definitions |= dict.fromkeys(results, line)
        loop_variables = []
        if expression.startswith(("scf.for", "scf.while")):
            loop_variables = re.findall(rf"({VALUE}) = ({VALUE})", expression)
            for variable, initial_value in loop_variables:
                operands[variable] |= {initial_value, RUNTIME_INPUT}
            if expression.startswith("scf.for"):
                del loop_variables[0]  # the counter has no yielded value
        elif expression.startswith(("scf.yield", "scf.condition")):
            yielded = values[expression.startswith("scf.condition") :]
            for targets in regions[-1]:
                for target, value in zip(targets, yielded, strict=False):
                    operands[target].add(value)
        elif expression.startswith(("tt.func", "^bb", "partition")):
            for argument in values:
                operands[argument].add(RUNTIME_INPUT)
        else:
            is_input = expression.startswith(("tt.load", "tt.get_program_id", "tt.get_num_programs"))
            for result in results:
                operands[result] |= {RUNTIME_INPUT} if is_input else set(values)
        if line.startswith("}") and not line.endswith("{"):
            regions.pop()
        elif line.endswith("{") and not line.startswith("}"):
            regions.append((results, [variable for variable, _ in loop_variables]))
    return operands, definitions


def rename_partition_values(ttir):
    """Give the values of each warp-specialized partition unique names. Each is a scope that reuses those of others."""

    def prefix_values(partition):
        return partition[0].replace("%", f"%{partition[2]}.")

    return re.sub(r"^( *)(partition\d+)\(.*?^\1}", prefix_values, ttir, flags=re.MULTILINE | re.DOTALL)


def collect_dependencies(operands, values):
    """Return `values` and all values from which they are computed."""
    visited, pending = set(), list(values)
    while pending:
        if (value := pending.pop()) not in visited:
            visited.add(value)
            pending += operands[value]
    return visited


def find_32_bit_offsets(ttir):
    """Return the lines that multiply, shift or truncate a run-time value to 32 bits, and feed a pointer offset."""
    ttir = rename_partition_values(ttir)
    operands, definitions = parse_dataflow(ttir)
    offsets = re.findall(rf"tt\.addptr {VALUE}, ({VALUE})", ttir)
    assert offsets or "descriptor" in ttir, "The IR has no tt.addptr in the expected format."
    return sorted(
        definitions[value]
        for value in collect_dependencies(operands, offsets)
        if re.search(r"arith\.(muli|shli|trunci) .*[ x]i32>?( loc.*)?$", definitions.get(value, ""))
        and RUNTIME_INPUT in collect_dependencies(operands, [value])
    )


def count_spills(cubin, has_loop):
    """Return the number of local memory instructions: those inside innermost loops if `has_loop`, else all."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        if re.search(r"STACK:(\d+)", usage)[1] == "0":
            return 0
        sass = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
    lines = sass.splitlines()
    spills = [index for index, line in enumerate(lines) if re.search(r"\b(LDL|STL)\b", line)]
    if not has_loop:
        return len(spills)
    labels = {line.strip(" :"): index for index, line in enumerate(lines) if line.endswith(":")}
    # The retry path of a barrier wait lies after the last EXIT, and its backward branch is not a loop.
    end = max(index for index, line in enumerate(lines) if re.search(r"\bEXIT\b", line))
    branches = ((index, re.search(r"\bBRA\b.*`\((\S+)\)", line)) for index, line in enumerate(lines[:end]))
    loops = [range(labels[branch[1]], index) for index, branch in branches if branch]
    innermost = [x for x in loops if not any(other.start in x and other.stop in x for other in loops)]
    return sum(any(index in loop for loop in innermost) for index in spills)
