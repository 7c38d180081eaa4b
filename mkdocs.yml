site_name: matrad-kbp
site_description: Knowledge-based planning for matRad
strict: true
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., plugin]
          options:
            docstring_style: numpy
            docstring_section_style: list
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            heading_level: 3
nav:
  - Overview: index.md
  - Walk-throughs:
      - Planner: panel.md
      - Batch user: batches.md
      - Physicist: training.md
  - Planning:
      - planning.md
      - goals.md
      - protocols.md
      - lung.md
      - delivery.md
      - matrad.md
      - sites.md
  - Checking plans:
      - scoring.md
      - review.md
      - diagnostics.md
  - Files:
      - formats.md
      - dicom.md
      - segmentations.md
  - Methods:
      - planning-to-goals.md
      - methods.md
      - models.md
      - dvh-prediction.md
      - dose-engine.md
      - collapsed-cone.md
      - linear-programs.md
      - results.md
  - Programming:
      - python.md
      - api.md
      - architecture.md
