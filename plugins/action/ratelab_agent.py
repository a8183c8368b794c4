from ..modules import ratelab_agent
from ..plugin_utils.action import LabAction


class ActionModule(LabAction):
    module = ratelab_agent
