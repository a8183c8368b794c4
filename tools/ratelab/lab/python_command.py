"""How a host runs ratelab's Python code."""

from ansible_collections.ratelab.stack.plugins.module_utils.directory import PRIVATE_DIRECTORY


def build_python_command(python: str, lab_directory: str, manager: str, libraries: str) -> list[str]:
    """`libraries` is `services` or `load`. A local lab uses the controller's environment instead."""
    if manager == "supervisord":
        return [python, "-P"]
    private = f"{lab_directory}/{PRIVATE_DIRECTORY}"
    # Load workers cannot write beside the libraries, and Locust takes seconds to compile.
    options = ["-X", f"pycache_prefix={private}/scratch/bytecode"] if libraries == "load" else []
    return ["env", f"PYTHONPATH={private}/lib/code:{private}/lib/{libraries}", python, "-P", "-S", *options]
