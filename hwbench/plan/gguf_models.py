"""What `--gguf` checks of a model: the first tensor of each shape and format."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from hwbench.core.case import Case, escaped
from hwbench.core.op import Op
from hwbench.core.parameters import make_case
from hwbench.formats.gguf_file import StoredTensor, parts_of, read_gguf
from hwbench.plan.gguf_cases import inputs_of, parameters_for, settled
from hwbench.results.records import ModelWeights, TensorGroup

_MOST_NAMED = 3
# llama.cpp looks rows up in these, adds them, scales by them or convolves with them.
_NOT_MULTIPLIED = (
    "_embd.weight",
    "token_types.weight",
    ".bias",
    "conv1d.weight",
    "norm.weight",
    "ssm_a",
    "ssm_d",
)


class ModelPlan:
    def __init__(self, file: str, ops: Sequence[Op], as_run: Callable[[Case], Case]) -> None:
        """`as_run` gives a case the options of the whole run, which change its id."""
        self._as_run = as_run
        self.paths = parts_of(Path(file).expanduser())
        self.cases: list[Case] = []
        self.notes: list[str] = []
        """They name the tensors that cannot be checked."""
        parts = [read_gguf(path) for path in self.paths]
        self._folder, self._counts = Path(file).parent, parts[0].counts
        self._bytes = {
            name: size for part in parts for name, size in part.bytes_by_tensor().items()
        }
        alike: dict[tuple[int, int, int], list[StoredTensor]] = defaultdict(list)
        for tensor in (tensor for part in parts for tensor in part.tensors.values()):
            alike[tensor.ggml_id, tensor.rows, tensor.k].append(tensor)
        self.weights = ModelWeights(
            file=str(self._folder / self.paths[0].name),
            parts=len(parts),
            groups=[self._group(tensors, ops) for tensors in alike.values()],
        )
        if not self.cases:
            self.notes.insert(0, f"{file} holds no tensor that can be checked")

    def _group(self, tensors: Sequence[StoredTensor], ops: Sequence[Op]) -> TensorGroup:
        first = tensors[0]
        group = TensorGroup(
            tensors=len(tensors),
            stored_bytes=sum(self._bytes[tensor.name] for tensor in tensors),
            products_a_step=sum(map(self._products_a_step, tensors)),
        )
        named = {
            "gguf": escaped(str(self._folder / first.path.name)),
            "tensor": escaped(first.name),
        }
        reasons = []
        for op in ops:
            try:
                # All of them, so that a file which is cut short is noticed.
                for tensor in tensors:
                    parameters_for(op, tensor)
            except NotImplementedError as reason:
                reasons.append(str(reason))
                continue
            self.cases.append(case := self._as_run(make_case(op, settled(op, named))))
            group.cases.append(case.id)
            if len(inputs_of(op, case)) > 1:
                group.product = case.id
        if not group.cases:
            names = ", ".join(tensor.name for tensor in tensors[:_MOST_NAMED])
            more = f" and {len(tensors) - _MOST_NAMED} more" * (len(tensors) > _MOST_NAMED)
            why = "; ".join(dict.fromkeys(reasons))
            self.notes.append(
                f"not checked: {first.format} {first.rows}×{first.k} ({names}{more}): {why}"
            )
        return group

    def _products_a_step(self, tensor: StoredTensor) -> int:
        """How many of its matrices one token is multiplied by."""
        is_also_output = tensor.name == "token_embd.weight" and "output.weight" not in self._bytes
        if tensor.rows == 1 or (tensor.name.endswith(_NOT_MULTIPLIED) and not is_also_output):
            return 0
        if "_exps." in tensor.name:
            return min(self._counts.get("expert_used_count") or tensor.matrices, tensor.matrices)
        return tensor.matrices
