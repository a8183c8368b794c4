"""Adapts a locustfile's user classes to a run."""

from collections.abc import Callable
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

from locust import FastHttpUser, HttpUser, User
from locust.user.task import LOCUST_STATE_STOPPING, LOCUST_STATE_WAITING


def adapt_user_class(user_class: type[User], choose_listener: Callable[[], str | None]) -> None:
    """`choose_listener` gives each new user's URL, or None to keep its `host`."""
    if issubclass(user_class, HttpUser | FastHttpUser):
        user_class.__init__ = _wrap_initializer(user_class, choose_listener)  # type: ignore[method-assign]
        user_class.stop = _wrap_stop(user_class.stop)  # type: ignore[method-assign]


def _wrap_initializer(user_class: type[User], choose_listener: Callable[[], str | None]) -> Callable[..., None]:
    """A `host` that names a real service becomes the Host header, so that its virtual host still applies."""
    initialize, authority = user_class.__init__, _get_service_authority(user_class.host)
    base_path = urlsplit(user_class.host or "").path.rstrip("/")

    def initialize_user(user: Any, *arguments: Any, **options: Any) -> None:
        if type(user) is not user_class or not (listener := choose_listener()):
            initialize(user, *arguments, **options)
            return
        user.host = listener + base_path
        if authority and isinstance(user, FastHttpUser):
            user.default_headers = {"Host": authority} | (user.default_headers or {})
        initialize(user, *arguments, **options)
        if authority and isinstance(user, HttpUser):
            user.client.headers.setdefault("Host", authority)

    return initialize_user


def _wrap_stop(stop: Callable[..., bool]) -> Callable[..., bool]:
    """Locust kills a waiting user asynchronously. If its wait ended first, it would die with a request in flight."""

    def stop_user(user: User, force: bool = False) -> bool:
        if user._state == LOCUST_STATE_WAITING:
            user._state, force = LOCUST_STATE_STOPPING, True
        return stop(user, force)

    return stop_user


def _get_service_authority(host: str | None) -> str | None:
    url = urlsplit(host or "")
    try:
        is_loopback = url.hostname == "localhost" or ip_address(url.hostname or "").is_loopback
    except ValueError:
        is_loopback = False
    return None if is_loopback else url.netloc.rpartition("@")[2] or None
