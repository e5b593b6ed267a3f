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
      - docs/choosing.md
      - docs/fitting.md
      - docs/one-card.md
      - docs/offload.md
      - docs/switching.md
      - docs/several-gpus.md
      - docs/troubleshooting.md
  - Library:
      - docs/optimizers.md
      - docs/layerwise.md
      - docs/muon.md
      - docs/formats.md
      - docs/blocks.md
      - docs/checkpoints.md
      - docs/sharding.md
      - docs/trainers.md
      - docs/paddle.md
      - docs/gpu.md
      - docs/api.md
  - Commands:
      - docs/setups.md
      - docs/planning.md
      - docs/live-plans.md
      - docs/doctor.md
      - docs/verify.md
      - docs/watching.md
      - docs/compare.md
  - Measurements:
      - docs/performance.md
      - docs/quality.md
      - docs/gpu-report.md
  - docs/architecture.md
  - CHANGELOG.md
