"""Lowering to LLVM that leaves tuples of arrays out of memory.

numba keeps a variable in a stack slot, and loads all of it to read one field. A tuple of a model's
arrays has several hundred scalar fields, and LLVM would split each such load into as many.
"""

from collections import Counter
from typing import Any

from llvmlite import ir
from numba.core import compiler_machinery, lowering, typed_passes
from numba.core import ir as numba_ir
from numba.core.analysis import must_use_alloca


class _FoldingBuilder(ir.IRBuilder):  # type: ignore[misc]
    def extract_value(self, agg: Any, idx: Any, name: str = "") -> Any:
        """Return the value that was inserted into `agg` at `idx`, if known, or else extract it."""
        indexes = list(idx) if isinstance(idx, (tuple, list)) else [idx]
        source = agg
        while isinstance(source, ir.InsertValue) and len(source.indices) == len(indexes):
            if list(source.indices) == indexes:
                return source.value
            source = source.aggregate
        return super().extract_value(agg, idx, name)


class _Lower(lowering.Lower):  # type: ignore[misc]
    def init(self) -> None:
        """Give no stack slot to a variable whose only assignment is in the entry block."""
        super().init()
        self._loop_ids: dict[int, Any] = {}
        if self.context.enable_nrt:  # Reference counting zeroes the slot of a deleted variable.
            return
        counts = Counter(name for block in self.blocks.values() for name in _list_targets(block))
        constants = {
            name for name in _list_targets(self.blocks[self.firstblk]) if counts[name] == 1
        }
        self._singly_assigned_vars |= constants - must_use_alloca(self.func_ir.blocks)

    def setup_function(self, fndesc: Any) -> None:
        super().setup_function(fndesc)
        self.builder = _FoldingBuilder(self.entry_block)
        self.call_helper = self.call_conv.init_call_helper(self.builder)

    def lower_inst(self, inst: Any) -> None:
        super().lower_inst(inst)
        if isinstance(inst, numba_ir.Jump) and self.blkmap[inst.target].is_terminated:
            # An earlier block, so this closes a loop.
            if inst.target not in self._loop_ids:
                self._loop_ids[inst.target] = _create_loop_id(self.module)
            self.builder.block.terminator.set_metadata("llvm.loop", self._loop_ids[inst.target])

    def lower_normal_function(self, fndesc: Any) -> None:
        super().lower_normal_function(fndesc)
        _remove_unused_aggregates(self.function)


def _remove_unused_aggregates(function: Any) -> None:
    """Remove the instructions that build unread tuples: each would print the tuple's whole type."""
    instructions = [each for block in function.blocks for each in block.instructions]
    pending = [each for each in instructions if not isinstance(each, ir.InsertValue)]
    used_ids = set(map(id, pending))
    while pending:
        user = pending.pop()
        is_phi = isinstance(user, ir.PhiInstr)
        for operand in [value for value, _ in user.incomings] if is_phi else user.operands:
            if isinstance(operand, ir.InsertValue) and id(operand) not in used_ids:
                used_ids.add(id(operand))
                pending.append(operand)
    for block in function.blocks:
        block.instructions[:] = [each for each in block.instructions if id(each) in used_ids]


def _create_loop_id(module: Any) -> Any:
    """Return metadata that lets LLVM unroll a loop only to vectorize it, or by a constant count.

    Unrolling other loops takes a quarter of LLVM's time, and does not speed up kernels.
    """
    loop_id = ir.MDValue(module, (), name=str(len(module.metadata)))
    loop_id.operands = (loop_id, module.add_metadata(["llvm.loop.unroll.runtime.disable"]))
    return loop_id


def _list_targets(block: Any) -> list[str]:
    return [assignment.target.name for assignment in block.find_insts(numba_ir.Assign)]


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class KernelLowering(typed_passes.BaseNativeLowering):  # type: ignore[misc]
    """Takes the place of numba's `NativeLowering` pass."""

    _name = "kernel_lowering"
    lowering_class = _Lower
