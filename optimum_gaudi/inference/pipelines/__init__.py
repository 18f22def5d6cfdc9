"""One pipeline per task: how to cut a clip's audio, what to ask the device for each chunk, how to join the answers."""
