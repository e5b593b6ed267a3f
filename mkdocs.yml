site_name: minimoment
site_dir: build/site
use_directory_urls: false
strict: true
hooks: [docs/site.py]
exclude_docs: site.py
watch: [README.md, src]

theme:
  name: readthedocs
  highlightjs: false

validation:
  anchors: warn
  omitted_files: warn

markdown_extensions:
  - toc: { permalink: true }
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            members: false
            show_bases: false
            show_source: false
            show_root_heading: true
            merge_init_into_class: true
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }

nav:
  - index.md
  - Guides:
      - docs/fitting.md
      - docs/one-card.md
      - docs/choosing.md
      - docs/checkpoints.md
      - docs/sharding.md
      - docs/troubleshooting.md
  - Library:
      - docs/optimizers.md
      - docs/layerwise.md
      - docs/muon.md
      - docs/trainers.md
      - docs/paddle.md
      - docs/gpu.md
      - docs/api.md
  - Commands:
      - docs/planning.md
      - docs/doctor.md
      - docs/setups.md
      - docs/watching.md
      - docs/compare.md
  - Measurements:
      - docs/performance.md
      - docs/quality.md
      - docs/gpu-report.md
  - Contributing:
      - docs/architecture.md
      - docs/internals.md
      - docs/testing.md
  - CHANGELOG.md
