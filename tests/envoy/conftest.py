from support.deployment import api, deployment, ratelab  # noqa: F401
