"""Writes wgmma instructions as C++ functions. Inline PTX has to name each register of a tile."""


def wgmma(
    name: str, element: str, columns: int, a_in_registers: bool = False, b_by_row: bool = False
) -> str:
    """`name(sums, a, b, adds)` starts sums[64 × columns] = a · b, plus sums if `adds`.

    It takes 32 bytes of k. An operand in shared memory is given by its descriptor, and has k along
    its rows, unless it is b and `b_by_row`.
    """
    count, kind = columns // 2, element.lower()
    a = [f'"r"(a.{word})' for word in "xyzw"] if a_in_registers else ['"l"(a)']
    numbers = [f"%{number}" for number in range(count + len(a) + 2)]
    sums, left, (right, adds) = numbers[:count], numbers[count:-2], numbers[-2:]
    operands = [_vector(sums), _vector(left) if a_in_registers else left[0], right, "p", "1", "1"]
    if element != "E4M3":
        operands += ["0"] * (not a_in_registers) + [str(int(b_by_row))]
    shape = f"m64n{columns}k{32 if element == 'E4M3' else 16}"
    descriptor = "unsigned long long"
    a_type = "uint4" if a_in_registers else descriptor
    outputs = ", ".join(f'"+f"(sums[{index}])' for index in range(count))
    return f"""
__device__ inline void {name}(float (&sums)[{count}], {a_type} a, {descriptor} b, bool adds) {{
  asm volatile("{{ .reg .pred p; setp.ne.s32 p, {adds}, 0; "
      "wgmma.mma_async.sync.aligned.{shape}.f32.{kind}.{kind} {", ".join(operands)}; }}"
      : {outputs} : {", ".join(a)}, "l"(b), "r"(int(adds)));
}}
"""


def _vector(registers: list[str]) -> str:
    return "{" + ", ".join(registers) + "}"
