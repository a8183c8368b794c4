from ..modules import ratelab_confirm
from ..plugin_utils.action import LabAction


class ActionModule(LabAction):
    module = ratelab_confirm
