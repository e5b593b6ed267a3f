"""A hook of MkDocs. It lays the site out as the repository is, so that links work in both."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
_LINKED = ("LICENSE", "CHANGELOG.md", "examples/*.py", "benchmarks/*/published/*")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    manual = [each for each in files if each.src_dir == config.docs_dir]
    for each in manual:
        files.remove(each)
    paths = [ROOT / "docs" / each.src_uri for each in manual if each.inclusion.is_included()]
    paths += [path for pattern in _LINKED for path in ROOT.glob(pattern)]
    places = {path.relative_to(ROOT).as_posix(): path for path in paths}
    for place, path in (places | {"index.md": ROOT / "README.md"}).items():
        files.append(File.generated(config, place, abs_src_path=str(path)))
    return files
