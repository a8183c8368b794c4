"""The lab's three traffic classes: locust -f locustfiles/plans.py --listeners URL,URL"""

from locust import task

from ratelab.load.users import ListenerUser


class FreeUser(ListenerUser):
    """Shares one small quota with all free users, on every proxy."""

    weight = 5

    @task
    def send_request(self) -> None:
        self.send("free", headers={"x-plan": "free"})


class ProUser(ListenerUser):
    """Shares the larger quota of the pro plan."""

    weight = 4

    @task
    def send_request(self) -> None:
        self.send("pro", headers={"x-plan": "pro"})


class LocalUser(ListenerUser):
    """Is subject to the local limit of each proxy."""

    weight = 1

    @task
    def send_request(self) -> None:
        self.send("local", "/local")
