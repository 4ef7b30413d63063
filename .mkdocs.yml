# pip install ".[docs]" && mkdocs serve -f .mkdocs.yml
site_name: im_bridge
site_dir: build/site
exclude_docs: "*.py"
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            docstring_options: {warnings: false}
            heading_level: 3
            merge_init_into_class: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
validation:
  omitted_files: warn
  anchors: warn
not_in_nav: /comparisons/*.md
nav:
  - index.md
  - tutorial.md
  - curves.md
  - choosing.md
  - Problems:
      - problems/coverage.md
      - problems/zero-variance.md
      - problems/separation.md
      - problems/jeffreys.md
      - problems/sensitivity.md
  - Reference:
      - models.md
      - latent.md
      - simulators.md
      - methods.md
      - families.md
      - associations.md
      - neural.md
      - calibration.md
      - audit.md
      - results.md
      - api.md
  - Evidence:
      - comparisons.md
      - validation.md
      - performance.md
  - Project:
      - architecture.md
      - changelog.md
