- id: crosstrain
  name: crosstrain check
  description: Rehearse a PyTorch program on virtual devices. Name the program in `args`.
  entry: crosstrain check
  # The program needs the project's own environment, so crosstrain is taken from there.
  language: system
  pass_filenames: false
  files: \.(py|ipynb)$
