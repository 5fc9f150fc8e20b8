"""The recipes that rebuild the shipped models: `python -m recipes NAME DATA_DIRECTORY -o OUTPUT_DIRECTORY`.

The module of a model has its name, with underscores, and a function `build_model(data_directory, output_directory)`.
"""
