from ..modules import ratelab_preflight
from ..plugin_utils.action import LabAction


class ActionModule(LabAction):
    module = ratelab_preflight
