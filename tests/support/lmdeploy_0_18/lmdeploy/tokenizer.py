from collections import namedtuple

DetokenizeState = namedtuple("DetokenizeState", "ids_offset")


class Tokenizer:
    def detokenize_incrementally(self, all_input_ids, state):
        return "text", DetokenizeState(len(all_input_ids))
