"""The model log: the records of the `models` topic, and the registry state derived from them.

Every process applies the same single partition in order, so all agree without a lock. A record that
lost a race, such as the second of two leaders' models, has no effect. The records' tags and field
names are stored, and must not change.
"""

from typing import assert_never

import msgspec
from msgspec.structs import replace

from yoda_stream.common.clock import DAY_MS, HOUR_MS
from yoda_stream.experiments.phases import (
    Definition,
    Phase,
    apply_definitions,
    get_running_definitions,
)
from yoda_stream.experiments.progress import ArchiveProgress
from yoda_stream.experiments.report import ExperimentReport
from yoda_stream.models.model import ModelInfo

FORMAT_VERSION = 1
KEPT_NEWEST = 5
KEPT_DAYS = 7
_UPLOAD_TIMEOUT_MS = 6 * HOUR_MS


class Manifest(msgspec.Struct, frozen=True):
    """The location, size and checksum of a model file's chunks."""

    upload: str
    """Chunks are keyed `<upload>/<index>`. No two uploads share a key, even of one model."""
    start_offset: int
    stop_offset: int
    n_bytes: int
    checksum: str
    """`n_bytes` and `checksum` are those of the file, before compression."""
    info: ModelInfo
    compressed_bytes: int | None = None
    """The total size of the chunks if each is a Zstandard frame; `None` if they are plain."""

    @property
    def version(self) -> str:
        return self.info.version


class _Record(msgspec.Struct, frozen=True, tag_field="action", kw_only=True):
    format: int = FORMAT_VERSION


class UploadRecord(_Record, tag="upload", frozen=True):
    """Precedes an upload's chunks, so that they can be deleted if the publisher crashes."""

    upload: str
    n_chunks: int


class PublishRecord(_Record, tag="publish", frozen=True):
    """Adds the model in `manifest` as the newest version."""

    manifest: Manifest
    volume: int
    """The number of training events before sampling."""
    revision: int | None = None
    """The registry revision that the compaction started from; None for a manual publication."""


class RejectionRecord(_Record, tag="refuse", frozen=True):
    """The model trained at registry `revision` was rejected for `reason`."""

    reason: str
    revision: int


class PinRecord(_Record, tag="pin", frozen=True):
    """Keeps `version` live until an `UnpinRecord`."""

    version: str


class UnpinRecord(_Record, tag="unpin", frozen=True):
    """Makes the newest version live again."""


class RollbackRecord(_Record, tag="rollback", frozen=True):
    """Pins the version before the live one."""


class CleanupRecord(_Record, tag="sweep", frozen=True):
    """The chunks of these uploads have been deleted."""

    uploads: list[str]


class TrendsRecord(_Record, tag="trends", frozen=True):
    """Publishes trends, which ignore pins. All share one key, so log compaction keeps the last."""

    manifest: Manifest
    fresh_ms: int
    """How long the trends stay valid."""


class ExperimentsRecord(_Record, tag="experiments", frozen=True):
    """From now on exactly these experiments run, which starts, changes or stops some."""

    definitions: dict[str, Definition]


class ResultsRecord(_Record, tag="results", frozen=True):
    """The progress and latest report of the phase with key `phase`. Each phase has one key."""

    phase: str
    progress: ArchiveProgress
    report: ExperimentReport | None = None


ModelLogRecord = (
    UploadRecord
    | PublishRecord
    | RejectionRecord
    | PinRecord
    | UnpinRecord
    | RollbackRecord
    | CleanupRecord
    | TrendsRecord
    | ExperimentsRecord
    | ResultsRecord
)
_decode_record = msgspec.json.Decoder(ModelLogRecord).decode


class _FormatProbe(msgspec.Struct):
    format: int


class ModelVersion(msgspec.Struct, frozen=True):
    """A published model in the registry."""

    manifest: Manifest
    volume: int
    published_ms: int
    is_manual: bool


class ModelRegistryState(msgspec.Struct, frozen=True):
    """The result of applying the model log's records in order."""

    versions: dict[str, ModelVersion] = {}
    """The versions not yet pruned, oldest first."""
    pinned: str | None = None
    proven: frozenset[str] = frozenset()
    """Versions that have been live, and were not rolled back."""
    revision: int = 0
    """Counts the models published and rejected."""
    rejection_count: int = 0
    """The number of consecutive rejections."""
    first_ms: int | None = None
    """When the first model was published."""
    evaluated_ms: int | None = None
    """When a model was last published or rejected."""
    uploads: dict[str, tuple[int, int]] = {}
    """The chunk count and start time of each upload that still has chunks."""
    garbage: frozenset[str] = frozenset()
    """Uploads that no later record can reference."""
    trends: Manifest | None = None
    trends_ms: int | None = None
    trends_stale_ms: int = 0
    has_newer_format: bool = False
    phases: tuple[Phase, ...] = ()
    """Those of all experiments, oldest first."""
    results: dict[str, ResultsRecord] = {}

    def get_results(self, phase: Phase) -> ResultsRecord:
        """Return the latest results of `phase`, which are empty at first."""
        return self.results.get(phase.key) or ResultsRecord(phase.key, ArchiveProgress())

    @property
    def newest(self) -> str | None:
        return next(reversed(self.versions), None)

    @property
    def live(self) -> str | None:
        return self.pinned or self.newest

    @property
    def previous(self) -> str | None:
        """The rollback target: the latest earlier version, preferring one that has been live."""
        order = list(self.versions)
        earlier = order[: order.index(self.live)] if self.live else []
        choices = [version for version in earlier if version in self.proven] or earlier
        return choices[-1] if choices else None

    @property
    def candidates(self) -> list[ModelVersion]:
        """The live version, followed by the fallbacks in case it cannot be loaded."""
        order = [self.live, self.previous, *reversed(self.versions)]
        return [self.versions[version] for version in dict.fromkeys(order) if version]


def apply_record(
    registry: ModelRegistryState, value: bytes | None, time_ms: int
) -> ModelRegistryState:
    """Return `registry` after the record `value`, appended at `time_ms`; skip an invalid one."""
    try:
        if msgspec.json.decode(value or b"", type=_FormatProbe).format > FORMAT_VERSION:
            return replace(registry, has_newer_format=True)
        record = _decode_record(value or b"")
    except ValueError, RecursionError:
        return registry
    registry = _apply_action(registry, record, time_ms)
    if registry.live is None or registry.live in registry.proven:
        return registry
    return replace(registry, proven=registry.proven | {registry.live})


def _apply_action(
    registry: ModelRegistryState, record: ModelLogRecord, time_ms: int
) -> ModelRegistryState:
    match record:
        case UploadRecord(upload, n_chunks):
            return replace(registry, uploads={**registry.uploads, upload: (n_chunks, time_ms)})
        case PublishRecord():
            return _apply_publication(registry, record, time_ms)
        case RejectionRecord(_, revision):
            if revision != registry.revision:
                return registry
            rejection_count = registry.rejection_count + 1
            return replace(
                registry,
                revision=revision + 1,
                rejection_count=rejection_count,
                evaluated_ms=time_ms,
            )
        case PinRecord(version):
            return replace(registry, pinned=version) if version in registry.versions else registry
        case UnpinRecord():
            return replace(registry, pinned=None)
        case RollbackRecord():
            if registry.previous is None:
                return registry
            return replace(
                registry, pinned=registry.previous, proven=registry.proven - {registry.live}
            )
        case CleanupRecord(deleted_uploads):
            removed = registry.garbage.intersection(deleted_uploads)
            uploads = {key: value for key, value in registry.uploads.items() if key not in removed}
            return replace(registry, uploads=uploads, garbage=registry.garbage - removed)
        case TrendsRecord(manifest, fresh_ms):
            return replace(
                registry, trends=manifest, trends_ms=time_ms, trends_stale_ms=time_ms + fresh_ms
            )
        case ExperimentsRecord(definitions):
            return replace(
                registry, phases=apply_definitions(registry.phases, definitions, time_ms)
            )
        case ResultsRecord(phase):
            return replace(registry, results=registry.results | {phase: record})
    assert_never(record)


def _apply_publication(
    registry: ModelRegistryState, record: PublishRecord, time_ms: int
) -> ModelRegistryState:
    manifest = record.manifest
    in_use = {entry.manifest.upload for entry in registry.versions.values()}
    if manifest.upload not in registry.uploads.keys() - registry.garbage - in_use:
        return registry
    if record.revision not in (None, registry.revision):
        return replace(registry, garbage=registry.garbage | {manifest.upload})
    versions = {key: entry for key, entry in registry.versions.items() if key != manifest.version}
    versions[manifest.version] = ModelVersion(
        manifest, record.volume, time_ms, record.revision is None
    )
    registry = replace(
        registry,
        versions=versions,
        revision=registry.revision + 1,
        rejection_count=0,
        first_ms=time_ms if registry.first_ms is None else registry.first_ms,
        evaluated_ms=time_ms,
    )
    retained = _select_retained_versions(registry, time_ms)
    versions = {key: entry for key, entry in versions.items() if key in retained}
    cutoff_ms = time_ms - _UPLOAD_TIMEOUT_MS
    abandoned = {
        upload for upload, (_, start_ms) in registry.uploads.items() if start_ms < cutoff_ms
    }
    unused = (in_use | abandoned) - {entry.manifest.upload for entry in versions.values()}
    return replace(
        registry,
        versions=versions,
        proven=registry.proven & retained,
        garbage=registry.garbage | unused,
    )


def _select_retained_versions(registry: ModelRegistryState, now_ms: int) -> set[str | None]:
    first_of_day: dict[int, str] = {}
    for version, entry in registry.versions.items():
        if (day := entry.published_ms // DAY_MS) >= now_ms // DAY_MS - KEPT_DAYS:
            first_of_day.setdefault(day, version)
    newest = list(registry.versions)[-KEPT_NEWEST:]
    running = get_running_definitions(registry.phases).values()
    arm_models = {arm.model for definition in running for arm in definition.arms}
    return {registry.live, registry.previous, *arm_models, *newest, *first_of_day.values()}
