"""The processing pipeline, whose processes are connected by ZeroMQ.

The source reads the input, the workers analyse it, and the recorder writes the run file. A supervisor runs them all.
"""
