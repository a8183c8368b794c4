from __future__ import annotations

from typing import Any

from ..module_utils.entry_point import Parameters, Result
from ..modules import ratelab_install
from ..plugin_utils.action import LabAction


class ActionModule(LabAction):
    """Uploads the archives first. The copy module would cost two more module calls, and hash each file three times."""

    module = ratelab_install

    def call_module(self, parameters: Parameters, task_vars: Any) -> Result:
        if not self._task.check_mode:
            # Ansible removes this directory after the task.
            upload_directory = self._make_tmp_path()
            for archive in parameters["archives"]:
                remote_path = f"{upload_directory}{archive['name']}.tar.zst"
                archive["path"] = self._transfer_file(archive["path"], remote_path)  # type: ignore[no-untyped-call]
        return super().call_module(parameters, task_vars)
