"""The Redis commands of one increment.

A fixed window needs only INCRBY and EXPIRE, as in envoyproxy/ratelimit, so the same ACL users and proxies work.
Other algorithms and refunds run a script, whose keys are declared and share a cluster slot.
"""

import hashlib
import math
import random
import struct
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypeAlias

from ratelab.algorithms.counters import COUNTERS
from ratelab.algorithms.decision import CounterState, StoreError
from ratelab.limiter.redis_connection import ReplyCallback, ReplyError, pack_command
from ratelab.rules import Algorithm, Rule, Window, build_redis_key

StateCallback: TypeAlias = Callable[[CounterState | StoreError], None]
CommandSender: TypeAlias = Callable[[bytes, bytes, ReplyCallback], None]  # key, packed command, callback

MAX_DELAY = 60
# Formatting these two is three times as fast as `pack_command`.
_INCRBY, _EXPIRE = (b"*3\r\n$6\r\n" + name + b"\r\n$%d\r\n%s\r\n$%d\r\n%s\r\n" for name in (b"INCRBY", b"EXPIRE"))
_SCRIPT_TEMPLATE = Path(__file__).with_name("consume.lua").read_text()
_pack_window, _unpack_state = struct.Struct("<5d").pack, struct.Struct("<4q").unpack


class RuleCommands:
    """What the counters of one rule have in common."""

    def __init__(
        self, rule: Rule, send_command: CommandSender, key_prefix: str, jitter: int, on_expiry_reply: ReplyCallback
    ) -> None:
        self.rule, self.send_command, self.key_prefix, self.jitter = rule, send_command, key_prefix, jitter
        self.on_expiry_reply = on_expiry_reply
        self.limit = rule.windows[0].limit
        self.start = self.end = 0  # of the current fixed window
        self.key_suffix, self._ttl = "", 0

    def advance_window(self, now: int) -> None:
        window = self.rule.windows[0]
        self.start, self.end = window.get_bounds(now)
        self.key_suffix = build_redis_key("", "", window, self.start / 1e6)
        # Later hits do not renew the TTL, and a request that is delayed past the window must still find the count.
        seconds = math.ceil((self.end - self.start) / 1e6)
        self._ttl = seconds + min(seconds, MAX_DELAY)

    def send_expiry(self, key: bytes) -> None:
        ttl = b"%d" % (self._ttl + int(random.random() * self.jitter))
        self.send_command(key, _EXPIRE % (len(key), key, len(ttl), ttl), self.on_expiry_reply)


class FixedWindowCounter:
    __slots__ = ("_command", "_commands", "_cost", "_key", "_stem", "_window_end")

    def __init__(self, commands: RuleCommands, stem: str, cost: int) -> None:
        self._commands, self._stem, self._cost, self._window_end = commands, stem, cost, 0

    def consume(self, now: int, on_state: StateCallback) -> None:
        commands = self._commands
        if not commands.start <= now < commands.end:
            commands.advance_window(now)
        until_end = commands.end - now
        # The first use may follow a rule change, to a longer window than the one that created the key.
        if is_first_use := self._window_end != commands.end:
            self._window_end = commands.end
            self._key = f"{commands.key_prefix}{self._stem}{commands.key_suffix}".encode()
            cost = b"%d" % self._cost
            self._command = _INCRBY % (len(self._key), self._key, len(cost), cost)
        key = self._key
        commands.send_command(key, self._command, partial(self._handle_count, key, until_end, is_first_use, on_state))
        if is_first_use:
            commands.send_expiry(key)

    def _handle_count(self, key: bytes, until_end: int, has_expiry: bool, on_state: StateCallback, count: Any) -> None:
        if type(count) is not int:
            on_state(count)
            return
        if count == self._cost and not has_expiry:  # Redis had lost the key
            self._commands.send_expiry(key)
        on_state((self._commands.limit - count, until_end, 0, 0))

    def evaluate(self, now: int, on_state: StateCallback) -> None:
        """Report the state that `consume` would, without consuming."""
        commands, window = self._commands, self._commands.rule.windows[0]
        key = build_redis_key(commands.key_prefix, self._stem, window, now / 1e6).encode()

        def handle_value(value: Any) -> None:
            if isinstance(value, StoreError):
                on_state(value)
            else:
                count = int(value) if value and value.isdigit() else 0
                on_state((commands.limit - count - self._cost, window.get_bounds(now)[1] - now, 0, 0))

        commands.send_command(key, pack_command((b"GET", key)), handle_value)


class ScriptCounter:
    __slots__ = ("_commands", "_cost", "_stem")

    def __init__(self, commands: RuleCommands, stem: str, cost: int) -> None:
        self._commands, self._stem, self._cost = commands, stem, cost

    def consume(self, now: int, on_state: StateCallback) -> None:
        self._run_script(now, on_state, may_consume=True)

    def evaluate(self, now: int, on_state: StateCallback) -> None:
        self._run_script(now, on_state, may_consume=False)

    def _run_script(self, now: int, on_state: StateCallback, may_consume: bool) -> None:
        commands, windows = self._commands, self._commands.rule.windows
        keys = [build_redis_key(commands.key_prefix, self._stem, window, now / 1e6).encode() for window in windows]
        packed_windows = b"".join([_serialize_window(window, now) for window in windows])
        arguments: tuple[bytes | int, ...] = (len(keys), *keys, now, self._cost, int(may_consume), packed_windows)
        script, digest = _build_script(commands.rule)

        def handle_reply(reply: Any) -> None:
            if type(reply) is ReplyError and reply.code == "NOSCRIPT":  # nothing was executed
                commands.send_command(keys[0], pack_command((b"EVAL", script, *arguments)), handle_state)
            else:
                handle_state(reply)

        def handle_state(reply: Any) -> None:
            on_state(_unpack_state(reply) if type(reply) is bytes else reply)

        commands.send_command(keys[0], pack_command((b"EVALSHA", digest, *arguments)), handle_reply)


RedisCounter: TypeAlias = FixedWindowCounter | ScriptCounter


def _serialize_window(window: Window, now: int) -> bytes:
    until_end = window.get_bounds(now)[1] - now
    numbers = _pack_window(window.micros, window.limit, window.burst, window.max_delay_micros, until_end)
    return b"%s\0%s" % (window.algorithm.encode(), numbers)


@lru_cache(maxsize=16384)
def _build_script(rule: Rule) -> tuple[bytes, str]:
    """The script and its SHA-1. It has only the rule's algorithms, because each call defines its functions anew."""
    return _render_script(frozenset(window.algorithm for window in rule.windows))


@lru_cache
def _render_script(algorithms: frozenset[Algorithm]) -> tuple[bytes, str]:
    source = "".join(COUNTERS[algorithm].LUA for algorithm in sorted(algorithms))
    script = _SCRIPT_TEMPLATE.replace("-- $ALGORITHMS", source).encode()
    return script, hashlib.sha1(script, usedforsecurity=False).hexdigest()
