from ..modules import ratelab_service
from ..plugin_utils.action import LabAction


class ActionModule(LabAction):
    module = ratelab_service
