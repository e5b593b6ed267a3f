"""`read_setup`, which runs the five stages in order, and the `Setup` that it returns."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from minimoment.core.errors import InputError
from minimoment.tools.runconfig.arguments import ArgumentLayer
from minimoment.tools.runconfig.frameworks import COMMAND_NAMES, ENVIRONMENT_VARIABLES
from minimoment.tools.runconfig.identify.flags import read_typed_flags
from minimoment.tools.runconfig.identify.sources import identify_sources
from minimoment.tools.runconfig.merge.decide import merge_settings
from minimoment.tools.runconfig.merge.resolution import Resolution
from minimoment.tools.runconfig.origins import printable
from minimoment.tools.runconfig.parse.inputs import parse_input
from minimoment.tools.runconfig.read import read_inputs
from minimoment.tools.runconfig.settings import RunSettings
from minimoment.tools.runconfig.translate.translation import translate_sources


def read_setup(files: Sequence[str | Path] = (), flags: Sequence[str] = ()) -> "Setup":
    """Read a set-up. A later file overrides an earlier one, and the flags override them all.

    Args:
        files: Paths, "-" for standard input, or command lines. A file's kind is told from its
            content, not from its name.
        flags: The words as typed, such as `["--bf16", "--gpus=8"]`.

    Raises:
        InputError: If a file or a flag cannot be read.
    """
    with _printable_errors():
        typed_flags = read_typed_flags(flags)
        texts = read_inputs(files, COMMAND_NAMES)
        parsed = [parse_input(text, ENVIRONMENT_VARIABLES) for text in texts]
        sources = identify_sources(parsed, typed_flags)
        translation = translate_sources(sources)
        resolution = merge_settings(translation)
        return Setup(resolution)


class Setup:
    """A training run, as its files and flags describe it.

    Attributes:
        settings: The value of every setting.
        origins: Where each field of `settings` came from.
        framework: The name of the training framework.
        arguments: The Trainer's and the framework's arguments, as they were written.
        launcher: Accelerate's config and the launcher's flags, with their sections flattened.
        deepspeed: The DeepSpeed config, if the run uses DeepSpeed.
        fsdp: FSDP's options without their `fsdp_` prefix, if the run uses FSDP.
        files: The kind of each file that was read, by its name.
        documents: The contents of the JSON and YAML files, by name.
        program: The training script or tool that a command starts, or the empty string.
        bad_line_end: The characters with which a line of that command ends, if bash would not
            read them as a clean line end or continuation.
        complete: Whether a file or script gave the run's arguments. If so, an argument that is
            missing has its default. If not, it is simply unknown.
        assumed: The settings that had to be guessed.
        not_understood: Each key, flag or file that was neither used nor known to be harmless.
        notes: Remarks on input that was read in a way that the user may not expect.
    """

    def __init__(self, resolution: Resolution) -> None:
        self._sources = resolution.sources
        self._hidden_size = resolution.hidden_size
        self._model_dtype = resolution.model_dtype

        self.settings = RunSettings(
            **{name: entry.value for name, entry in resolution.decided.items()}
        )
        self.origins = {name: entry.origin for name, entry in resolution.decided.items()}
        self.framework = resolution.framework.name
        self.arguments = resolution.arguments
        self.launcher = resolution.launcher
        self.deepspeed = resolution.deepspeed
        self.fsdp = resolution.fsdp
        self.files = dict(resolution.sources.files)
        self.documents = resolution.sources.documents
        self.program = resolution.sources.program
        self.bad_line_end = resolution.sources.bad_line_end
        self.complete = resolution.sources.complete
        self.assumed = {
            name: entry
            for name, entry in resolution.decided.items()
            if entry.origin.kind == "assumed" and name != "engine"
        }
        self.not_understood = tuple(dict.fromkeys(resolution.not_understood))
        self.notes = tuple(dict.fromkeys(printable(note) for note in resolution.notes))
        if self.deepspeed:
            self.deepspeed.resolve(self.settings, resolution.hidden_size)
            if self.deepspeed.has_own_file:
                self.files[self.deepspeed.file] = "deepspeed"

    def with_flags(self, flags: Sequence[str]) -> "Setup":
        """The same set-up with more flags, which override everything in it."""
        with _printable_errors():
            return self.with_layer(read_typed_flags(flags))

    def with_layer(self, flags: ArgumentLayer) -> "Setup":
        """As `with_flags`, for flags that have been parsed."""
        translation = translate_sources(self._sources.with_layer(flags))
        return Setup(merge_settings(translation, self._hidden_size, self._model_dtype))

    def with_model(self, hidden_size: int, dtype: str | None = None) -> "Setup":
        """The same set-up, with the settings that depend on the model's config filled in."""
        return Setup(merge_settings(translate_sources(self._sources), hidden_size, dtype))

    def without_deepspeed_values(self) -> "Setup":
        """The same set-up with no setting taken from the DeepSpeed JSON, to compare the two."""
        resolution = merge_settings(
            translate_sources(self._sources),
            self._hidden_size,
            self._model_dtype,
            use_deepspeed_values=False,
        )
        return Setup(resolution)


@contextmanager
def _printable_errors() -> Iterator[None]:
    """Escape the control characters in an error's message, which may quote the user's input."""
    try:
        yield
    except InputError as error:
        raise InputError(printable(str(error))) from None
