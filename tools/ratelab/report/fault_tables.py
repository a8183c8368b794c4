"""The tables of a run's alerts and of its Redis."""

from ratelab.formatting import format_duration
from ratelab.report.summary import format_incident
from ratelab.report.tables import Column, Table
from ratelab.storage.result import AlertOutcome, RedisUsage, Result


def build_alert_table(run: Result, max_rows: int) -> Table:
    incidents = run.incidents[:max_rows]
    labels = [f"{format_incident(run, incident)} at {incident.began:,.1f} s" for incident in incidents]
    columns = [
        Column(outcomes[0].name, list(map(_describe_alert, outcomes)), "text")
        for outcomes in zip(*(incident.alerts for incident in incidents), strict=True)
    ]
    return Table([Column("Fault", labels, "text"), *columns])


def build_server_table(redis: RedisUsage) -> Table:
    servers, total = redis.servers, sum(server.commands for server in redis.servers) or 1
    columns = [
        Column("Server", [server.name for server in servers], "text"),
        Column("Shard", [server.store for server in servers], "text"),
        Column("Commands", [f"{server.commands:,}" for server in servers]),
        Column("Share", [f"{server.commands / total:.0%}" for server in servers]),
        Column("CPU", [format_duration(server.cpu_seconds) for server in servers]),
        Column("Peak keys", [f"{server.peak_key_count:,}" for server in servers]),
        Column("Peak memory", [f"{server.peak_memory / 1e6:,.1f} MB" for server in servers]),
    ]
    return Table([column for column in columns if any(column.cells)])


def build_hot_key_table(run: Result, redis: RedisUsage) -> Table:
    keys = redis.hot_keys
    columns = [
        Column("Key", [key.key for key in keys], "text"),
        Column("Limit", [key.quota for key in keys], "text"),
        Column("Shard", [key.store for key in keys], "text"),
        Column("Requests", [f"{key.requests:,}" for key in keys]),
        Column("Share of all requests", [f"{key.requests / run.totals.planned:.1%}" for key in keys]),
    ]
    return Table([column for column in columns if any(column.cells)])


def _describe_alert(alert: AlertOutcome) -> str:
    if alert.fires_at is not None:
        return f"fires at {alert.fires_at:,} s"
    state = "no" if alert.pending_at is None else f"pending at {alert.pending_at:,} s"
    return state if alert.fires_after is None else f"{state}; fires after {alert.fires_after:,} s if it goes on"
