site_name: dali-mm
strict: true
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - Getting started:
      - install.md
      - tutorial-fine-tuning.md
      - tutorial-scenes.md
      - troubleshooting.md
  - Guides:
      - recipes.md
      - loader.md
      - checking.md
      - validation.md
      - conversations.md
      - scenes.md
      - preprocessed.md
      - sampling.md
      - sources.md
      - ranks.md
      - gpu.md
      - reliability.md
      - extending.md
  - Trainers:
      - transformers.md
      - trainer.md
      - spatial.md
      - g2vlm.md
      - 3d-trainers.md
      - nanovlm.md
      - unidisc.md
      - markup.md
  - Reference:
      - reference.md
      - api.md
      - media.md
      - glossary.md
  - Internals:
      - architecture.md
      - performance.md
      - verified.md
