from tests.tools.runconfig.reading import _among_the_samples  # noqa: F401
