site_name: lightning-qdaq
site_description: Sweeps of PyTorch Lightning Trainers for people who share a few GPUs
site_dir: build/site
strict: true
use_directory_urls: false # So that the pages also open from a folder, with no server.
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks.py]
watch: [lightning_qdaq, CHANGELOG.md, CONTRIBUTING.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false # It would come from another host. Pygments colours the code instead.
  navigation_depth: 2
extra_css: [pygments.css, site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/docstrings.py]
            filters: ["!^_"]
            heading_level: 3
            line_length: 100
            members_order: source
            merge_init_into_class: true
            docstring_section_style: list
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Sweeps:
      - Sweep a function: sweeps.md
      - Sweep an existing program: programs.md
      - Scores: scores.md
      - Racing: racing.md
      - Results and studies: results.md
      - Resuming: resuming.md
      - Your code: code.md
      - The command line: command-line.md
      - Hydra and other tools: other-tools.md
  - Machines:
      - Share GPUs: gpus.md
      - Clusters: clusters.md
  - Without a sweep:
      - Callbacks and the metric: callbacks.md
      - CIFAR data: data.md
  - Look up:
      - Reference: reference.md
      - Changelog: CHANGELOG.md
  - For contributors:
      - Contributing: CONTRIBUTING.md
      - Architecture: architecture.md
      - The sweep folder: folder-format.md
      - Benchmarks: benchmarks.md
