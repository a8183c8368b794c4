from ..modules import ratelab_teardown
from ..plugin_utils.action import LabAction


class ActionModule(LabAction):
    module = ratelab_teardown
