site_name: Bregma
site_dir: build/manual
use_directory_urls: false  # The built manual then opens from disk.
strict: true
theme:
  name: readthedocs
  highlightjs: false  # It would be fetched from a CDN.
extra_css: [manual.css]
exclude_docs: "*.py"
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - toc:
      permalink: true
      toc_depth: 3
hooks:
  - tools/manual_hooks.py
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            docstring_section_style: list
            filters: ["!^_"]

nav:
  - Getting started:
      - index.md
      - installing.md
      - verdicts.md
      - reports.md
  - Tasks:
      - registration.md
      - normalise.md
      - mask.md
      - intraop.md
      - synthesis.md
      - cortex.md
      - regions.md
      - fcd.md
      - longitudinal.md
      - quality.md
      - dicom.md
      - cohorts.md
      - datasets.md
      - python.md
  - Methods:
      - references.md
      - models.md
      - validation.md
      - performance.md
  - Reference:
      - commands.md
      - api.md
      - formats.md
      - summary.md
      - changelog.md
      - licences.md
  - Contributing:
      - contributing.md
      - architecture.md
