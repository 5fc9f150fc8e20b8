"""Read labelled data for training and evaluation, in the formats that labs use.

`dataset_reader.read_labelled_dataset` returns particle images for a classifier, and `annotations.read_annotated_fields`
returns slide regions for a detector or segmenter. Most other modules implement one input format each.
"""
