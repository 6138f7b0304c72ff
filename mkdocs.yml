site_name: kp_tf
site_description: Facial keypoints with Keras 3 and TensorFlow
theme:
  name: material
  font: false
  features: [content.code.copy]
nav:
  - index.md
  - training.md
  - python.md
  - configs.md
  - data.md
  - labeling.md
  - prediction.md
  - export.md
  - model-card.md
  - results.md
  - api.md
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            # A class documents the arguments that it inherits, and a generator's values.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            filters: public
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
