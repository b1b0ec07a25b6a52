site_name: attnkern
site_description: Fused attention kernels that edit and read attention as they compute it
site_dir: build/site
use_directory_urls: false # so that the site also opens from a folder, with no server
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /repository/
hooks: [tools/site_links.py]
extra_css: [site.css]

nav:
  - Start:
      - Home: index.md
      - tutorial.md
      - examples.md
      - comparison.md
      - glossary.md
  - Models:
      - models.md
      - tokens.md
      - outputs.md
      - viewer.md
      - patching.md
      - families.md
  - Studies:
      - probe.md
      - own-models.md
      - faithful.md
      - attribution.md
      - student.md
      - inputs.md
      - reports.md
      - results.md
  - Kernels:
      - api.md
      - gpu.md
      - benchmarks.md
  - Reference:
      - reference/calls.md
      - reference/models.md
      - reference/studies.md
      - formats.md
  - Contributing:
      - contributing.md
      - architecture.md
      - blocks.md
      - triton.md
      - releasing.md

theme:
  name: material
  font: false # no request leaves the site
  features: [navigation.tabs, toc.integrate, navigation.footer, content.code.copy, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } } # GitHub's anchors

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: { warn_missing_types: false }
            docstring_section_style: list
            extensions: [tools/site_fields.py]
            filters: ["!^_", "!^block_fast_path$"]
            heading_level: 3
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
