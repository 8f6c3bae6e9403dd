"""Topology, connections and codecs."""
