"""The LLVM half of compilation: one optimization and one code generation for each entry point.

numba's own library optimizes a function and emits its machine code, and does both again in every
function that calls it, directly or not.
"""

from typing import Any

from llvmlite import binding as llvm
from numba.core import codegen


class SubroutineLibrary(codegen.CPUCodeLibrary):  # type: ignore[misc]
    """The unoptimized LLVM module of one function, which only ever becomes part of another."""

    def finalize(self) -> None:
        self._finalized = True

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self.codegen._data_layout
        passes = llvm.create_new_module_pass_manager()
        passes.add_dead_code_elimination_pass()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, self.codegen._pass_builder())

    def _get_module_for_linking(self) -> Any:
        """Return a module of the function and all that it reaches, each dropped if unused."""
        module = llvm.parse_assembly(str(self.codegen._create_empty_module(self.name)))
        linked: dict[Any, None] = {}
        self._link_subroutines(module, linked)
        for library in linked:
            if not isinstance(library, SubroutineLibrary):
                module.link_in(library._get_module_for_linking(), preserve=True)
        for function in module.functions:
            if not function.is_declaration and function.linkage == llvm.Linkage.external:
                function.linkage = llvm.Linkage.linkonce_odr
        return module

    def _link_subroutines(self, module: Any, visited: dict[Any, None]) -> None:
        module.link_in(self._final_module, preserve=True)
        for library in self._linking_libraries:
            if library not in visited:
                visited[library] = None
                if isinstance(library, SubroutineLibrary):
                    library._link_subroutines(module, visited)


class EntryPointLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    """The machine code of the function `name`, its CPython wrapper, and its own copy of callees."""

    def serialize_using_object_code(self) -> tuple[str, str, tuple[bytes, bytes]]:
        """Return the object code. Nothing links it, so the bitcode only names its symbols."""
        definitions = [
            f'define void @"{function.name}"() {{ unreachable }}'
            for function in self.get_defined_functions()
            if function.linkage == llvm.Linkage.external
        ]
        bitcode = llvm.parse_assembly("\n".join(definitions)).as_bitcode()
        return self.name, "object", (self._get_compiled_object(), bitcode)

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self.codegen._data_layout

    def _optimize_final_module(self) -> None:
        module = self._final_module
        for function in self.get_defined_functions():
            # Reference counts are pruned by the signatures of numba's runtime, so those must stay.
            is_runtime = function.name.startswith("NRT_")
            if function.name == self.name:
                function.linkage = llvm.Linkage.external
            elif function.linkage == llvm.Linkage.linkonce_odr and not is_runtime:
                function.linkage = llvm.Linkage.internal
        # Most of a tuple's fields are unused: dropping them first shortens every later pass.
        passes = llvm.create_new_module_pass_manager()
        passes.add_always_inliner_pass()
        passes.add_global_dead_code_eliminate_pass()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_dead_arg_elimination_pass()
        passes.add_refprune_pass()
        passes.run(module, self.codegen._pass_builder())
        passes, builder = self.codegen._module_pass_manager()
        passes.run(module, builder)
