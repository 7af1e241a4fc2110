"""The run folder: its layout, and the rules that keep it sound while writers die or outstay their turn."""
