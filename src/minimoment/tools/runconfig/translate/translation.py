"""The entry point of stage 4: turns `Sources` into the arguments that the framework would see."""

from typing import NamedTuple

from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.arguments import ArgumentLayer, Arguments
from minimoment.tools.runconfig.frameworks import (
    ENVIRONMENT_VARIABLES,
    FRAMEWORKS,
    TrainingFramework,
)
from minimoment.tools.runconfig.identify.launcher import read_accelerate_config
from minimoment.tools.runconfig.identify.sources import Sources
from minimoment.tools.runconfig.translate.deepspeed import DeepSpeedConfig
from minimoment.tools.runconfig.translate.deepspeed_lookup import find_deepspeed
from minimoment.tools.runconfig.translate.program import constants, option_defaults


class Translation(NamedTuple):
    """The user's input as its framework reads it.

    Attributes:
        arguments: All files and flags, stacked in order of priority.
        ignored: The keys in files that this framework does not take, although another might.
        launcher: Accelerate's config and the launcher's flags.
        notes: The notes of `sources`, and those of this stage.
    """

    sources: Sources
    framework: TrainingFramework
    arguments: Arguments
    ignored: ArgumentLayer
    launcher: Arguments
    deepspeed: DeepSpeedConfig | None
    notes: list[str]


def translate_sources(sources: Sources) -> Translation:
    identified = FRAMEWORKS[sources.framework or "trainer"]
    framework = Arguments(sources.arguments).value(
        values.one_of(FRAMEWORKS), "framework", otherwise=identified
    )
    layers = [option_defaults(sources.code)] if sources.code else []
    ignored: ArgumentLayer = {}
    for layer in sources.arguments:
        translated, ignored_in_layer = _translate_layer(layer, framework)
        layers.append(translated)
        ignored |= ignored_in_layer

    # The script's constants override its flags, and the options of `minimoment run` override
    # both. Only the flags typed for this tool, which are the last layers, override those.
    is_typed = [any(entry.origin.kind == "flag" for entry in layer.values()) for layer in layers]
    if sources.code:
        layers.insert([*is_typed, True].index(True), constants(sources.code))
    typed = {name for layer in layers for name in layer if layer[name].origin.kind == "flag"}
    overrides = {name: entry for name, entry in sources.overrides.items() if name not in typed}
    arguments = Arguments([*layers, overrides])

    launcher = Arguments([read_accelerate_config(arguments), *sources.launcher])
    notes = list(sources.notes)
    deepspeed = find_deepspeed(sources, arguments, launcher, notes)
    return Translation(
        sources=sources,
        framework=framework,
        arguments=arguments,
        ignored=ignored,
        launcher=launcher,
        deepspeed=deepspeed,
        notes=notes,
    )


def _translate_layer(
    layer: ArgumentLayer, framework: TrainingFramework
) -> tuple[ArgumentLayer, ArgumentLayer]:
    """Return the layer as the framework reads it, and the entries that the framework ignores.

    Only the keys of files are translated. Typed flags may use any framework's names.
    """
    from_files: ArgumentLayer = {}
    typed: ArgumentLayer = {}
    ignored: ArgumentLayer = {}
    for name, entry in layer.items():
        is_taken = framework.extends_trainer or name in framework.vocabulary
        is_whole_file = not entry.origin.key  # A model's config.json stands for `model`.
        if entry.origin.kind != "file":
            typed[name] = entry
        elif is_taken or is_whole_file or name in ENVIRONMENT_VARIABLES:
            from_files[name] = entry
        elif entry.value is not None:
            ignored[name] = entry
    return framework.adapt(from_files) | typed, ignored
