"""The descriptors of logged requests under an Envoy config.

A real Envoy captures a random sample of each group of equivalent requests. The result applies to the whole group if
each value is a constant or a copy of a field in every sample. Otherwise the group is split by the fields that matter.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import polars as pl

from ratelab.envoy.literal import capture_literals
from ratelab.envoy.logged_requests import RequestBuilder, list_missing_headers
from ratelab.envoy.session import CaptureSession
from ratelab.envoy.trace import CapturedRequest, Descriptor
from ratelab.envoy_config.config import EnvoyConfig
from ratelab.envoy_config.routes import Action
from ratelab.errors import InputError
from ratelab.formatting import format_count, format_list
from ratelab.logs.fields import ADDRESS, PATH, resolve_field
from ratelab.preview.descriptor_table import DescriptorTable, Patterns, list_approximations
from ratelab.preview.equivalence import RequestGrouping
from ratelab.preview.matching import Descriptors, get_shape
from ratelab.rules import Rule

SAMPLE_SIZE = 16
"""The distinct values of each input that are captured in each group."""
MAX_CAPTURED_REQUESTS = 1_000_000
_Sample = dict[str, Any]


class EnvoyDescriptors:
    def __init__(self, config: EnvoyConfig, available_fields: Collection[str]) -> None:
        # The lab's keys have signed no token of a log. The headers that this filter adds come from the log.
        filters = (
            item
            for item in config.list_filters()
            if item.get_message("typed_config").type_name.endswith(".JwtAuthentication")
        )
        self._config = config.drop_filters([str(item.get("name")) for item in filters])
        self._available_fields, self._builder = available_fields, RequestBuilder(config, available_fields)
        self._grouping = RequestGrouping(config, self._builder.fields)
        self._table = DescriptorTable(lambda name: self._grouping.inputs[name].fill_null(""))
        self.fields = set(self._builder.fields)
        self.notes: list[str] = []
        self._is_prepared = False
        if not self.fields:
            raise InputError(config.where, "the log has no field that this config reads", "Map one with --field.")

    @property
    def shapes(self) -> list[Descriptor]:
        return self._table.shapes

    def prepare_requests(self, chunks: Iterable[pl.DataFrame]) -> None:
        """Call it before `build_descriptors`."""
        with CaptureSession(self._config) as session:
            while True:
                samples, counts = self._sample_groups(chunks)
                captured = self._capture_samples(session, [sample for group in samples.values() for sample in group])
                groups = {key: [(sample, next(captured)) for sample in group] for key, group in samples.items()}
                patterns = {key: self._infer_patterns(group) for key, group in groups.items()}
                if not (unexplained := next((groups[key] for key in groups if patterns[key] is None), None)):
                    break
                self._grouping.exact_inputs |= self._find_relevant_inputs(session, unexplained)
        for key, ((_, request), *_) in groups.items():
            self._table.add_request(key, request, patterns[key] or [])
        self.notes = list(self._list_notes([(group[0][1], counts[key]) for key, group in groups.items()]))
        self._is_prepared = True

    def build_descriptors(self, requests: pl.DataFrame) -> list[Descriptors]:
        return self._table.build_descriptors(self._assign_groups(requests))

    def explain_missing_input(self, rule: Rule) -> str | None:
        """None if some `rate_limits` item for the rule's keys needs nothing that the log lacks."""
        keys = [key for key, _ in rule.path]
        limits = (
            limit for route in self._config.routes for limit in route.global_limits if limit.domain == rule.domain
        )
        shapes = (shape for limit in limits for shape in limit.shapes if [action.key for action in shape] == keys)
        causes = [next(filter(None, map(self._explain_action, shape)), None) for shape in shapes]
        return causes[0] if causes and all(causes) else None

    def _explain_action(self, action: Action) -> str | None:
        kind, name = action.request_input or ("", "")
        if action.kind.endswith("remote_address") and ADDRESS not in self._available_fields:
            return "the log has no client address. Name its field with --field NAME=remote_address"
        if kind and (resolve_field(name) if kind == "header" else PATH) not in self._available_fields:
            target = name if kind == "header" else PATH
            return f"the log lacks the {name} {kind}. Log it, or name its field with --field NAME={target}"
        is_produced = any(key == action.key for shape in self.shapes for key, _ in shape.entries)
        if action.kind.endswith("metadata") and self._is_prepared and not is_produced:
            fix = f"Preview it without --envoy, with --field NAME={action.key}"
            return f"its key {action.key} comes from metadata, which the log does not give. {fix}"
        return None

    def _assign_groups(self, requests: pl.DataFrame) -> pl.DataFrame:
        return self._builder.clean_fields(requests).lazy().with_columns(key=self._grouping.build_key()).collect()

    def _sample_groups(self, chunks: Iterable[pl.DataFrame]) -> tuple[dict[int, list[_Sample]], Counter[int]]:
        """In each group, requests for the values of each input with the lowest hashes. Also the size of each group."""
        inputs, counts = self._grouping.inputs, Counter[int]()
        sampled: dict[str, pl.DataFrame] = {}
        for requests in chunks:
            rows = self._assign_groups(requests).select("key", **inputs)
            counts.update(dict(rows["key"].value_counts().iter_rows()))
            for name in inputs:
                ranked = rows.with_columns(rank=pl.col(name).hash())
                sampled[name] = _keep_lowest_ranks(sampled.get(name, ranked.clear()), ranked)
            if (sample_count := sum(map(len, sampled.values()))) > MAX_CAPTURED_REQUESTS:
                exact_inputs = format_list(sorted(inputs.keys() & self._grouping.exact_inputs) or ["path"])
                cause = f"treats each {exact_inputs} differently, so over {sample_count:,} requests need a capture"
                raise InputError(
                    self._config.where, cause, f"The limit is {MAX_CAPTURED_REQUESTS:,}. Use a shorter log."
                )
        samples: dict[int, list[_Sample]] = {}
        for sample in pl.concat(sampled.values()).drop("rank").unique(maintain_order=True).iter_rows(named=True):
            samples.setdefault(sample["key"], []).append(sample)
        return samples, counts

    def _capture_samples(self, session: CaptureSession, samples: list[_Sample]) -> Iterator[CapturedRequest]:
        return iter(capture_literals(session, list(map(self._builder.build_request, samples))))

    def _infer_patterns(self, group: list[tuple[_Sample, CapturedRequest]]) -> list[Patterns] | None:
        """None unless one template reproduces the descriptors of every sample."""
        if len({tuple((get_shape(item), item.cost) for item in request.descriptors) for _, request in group}) > 1:
            return None
        patterns = []
        for descriptors in zip(*(request.descriptors for _, request in group), strict=True):
            sources = []
            for entries in zip(*(descriptor.entries for descriptor in descriptors), strict=True):
                values = [value for _, value in entries]
                copies = (name for name in self._grouping.inputs if [sample[name] for sample, _ in group] == values)
                # An input that is constant in the sample is constant in the group.
                sources.append(next(copies, "") if len(set(values)) > 1 else None)
            patterns.append(tuple(sources))
        return None if any("" in sources for sources in patterns) else patterns

    def _find_relevant_inputs(self, session: CaptureSession, group: list[tuple[_Sample, CapturedRequest]]) -> set[str]:
        """The fields whose values change the descriptors in another way than by being copied."""
        fields, (base, _) = self.fields - self._grouping.exact_inputs, group[0]
        parameters = [name for name in self._grouping.inputs if name.startswith("?")]
        relevant = set()
        for field in fields:
            names = [field, *parameters] if field == PATH else [field]
            variants = [base | {name: sample[name] for name in names} for sample, _ in group]
            if self._infer_patterns(list(zip(variants, self._capture_samples(session, variants), strict=True))) is None:
                relevant.add(field)
        return relevant or fields

    def _list_notes(self, requests: list[tuple[CapturedRequest, int]]) -> Iterator[str]:
        rejections = Counter[str]()
        for request, count in requests:
            rejections[request.rejection] += count if request.rejection and not request.descriptors else 0
        for rejection, count in (+rejections).most_common(3):
            yield f"Envoy responds to {format_count(count, 'request')} with {rejection}, before any global limit."
        if any(shape.is_deferred for shape in self.shapes):
            yield "A cost comes from the response, which the log does not give. Its rule counts too little."
        yield from self._builder.list_notes(list_missing_headers(self._config, self._available_fields))
        yield from list_approximations(self.shapes, any(request.buckets for request, _ in requests))


def _keep_lowest_ranks(sampled: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    full_groups = sampled.group_by("key").agg(pl.len(), threshold=pl.max("rank")).filter(pl.col("len") == SAMPLE_SIZE)
    threshold = pl.col("key").replace_strict(full_groups["key"], full_groups["threshold"], default=None)
    candidates = pl.concat([sampled, rows.filter((pl.col("rank") < threshold).fill_null(True))]).unique(
        ["key", "rank"], keep="first"
    )
    return candidates.sort("rank").group_by("key").head(SAMPLE_SIZE).select(rows.columns)
