"""The algorithm, the tokens, and the order in which they are merged."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise

from validator.report import Finding
from validator.report.words import plural
from validator.text.compare.sides import Results, Sides, Undone, error_if
from validator.text.merging import from_byte_level, merger
from validator.text.tokenizer import WORD_START, Algorithm, Tokenizer
from validator.text.wording import MAX_CHARACTERS, quoted, shared_length, tokenizations

# Each search reads all the templates, and each example is merged twice, so a vocabulary must not set their number.
MAX_SEARCHES = 2000
# GGUF and SentencePiece store a score as float32.
SCORE_PRECISION = 2**-23
_BYTE_LEVEL_SPACE = "\u0120"


def changes(sides: Sides) -> Results:
    source, model = sides.source, sides.model
    wrong = _wrong_ids(sides)
    if sides.is_conversion and None in (source.algorithm, model.algorithm):
        yield Undone(f"the tokenizers were compared only in part: {model.storage.home} names a rare algorithm")
        if model.algorithm is None:  # such converters respell every token
            return
    yield from _token_changes(sides, wrong)
    yield from _added_token_changes(sides, set(wrong))
    yield from _score_changes(sides, set(wrong))
    if source.algorithm is model.algorithm:
        yield from _merge_changes(sides)
    elif source.algorithm and model.algorithm:
        # llama.cpp's converter has no other way to store the Unigram model of a decoder.
        is_usual = (source.algorithm, model.algorithm) == (Algorithm.UNIGRAM, Algorithm.PIECE_BPE)
        is_excused = is_usual and sides.is_conversion and not sides.is_from_pieces
        message = f"the algorithm is {model.algorithm}, but {source.algorithm} in the source"
        yield sides.changed("algorithm", message, error_if(not is_excused))


def _wrong_ids(sides: Sides) -> list[int]:
    expected, found = sides.source.tokens, sides.model.tokens
    differing = (
        []
        if expected.items() <= found.items()
        else [index for index in expected if found.get(index) != expected[index]]
    )
    if sides.is_conversion:  # it fills the embedding's spare rows with placeholders
        readable = (index for index in differing if index >= 0 and (sides.rows is None or index < sides.rows))
        return sorted(index for index in readable if not _is_respelt(index, found.get(index), sides.source))
    return sorted((*differing, *(found.keys() - expected.keys())))


def _is_respelt(index: int, found: str | None, source: Tokenizer) -> bool:
    if found is None:
        return False
    if index in source.added:  # the converter writes it as it decodes, with real spaces
        return _decoded(found) == _decoded(source.tokens[index])
    return found == source.respellings.get(index)


def _decoded(token: str) -> str:
    spaced = token.replace(WORD_START, " ").replace(_BYTE_LEVEL_SPACE, " ")
    return spaced.strip(" ") or spaced


def _token_changes(sides: Sides, wrong: list[int]) -> Iterator[Finding]:
    source, model = sides.source, sides.model

    def example(index: int) -> str:
        return (
            f"token {index} is {quoted(model.tokens.get(index))}, but {quoted(source.tokens.get(index))} in the source"
        )

    lost = [index for index in wrong if index in source.added and model.tokens.get(index, "[PAD").startswith("[PAD")]
    if changed := sorted(set(wrong).difference(lost)):
        count = f"{len(changed):,} of {len(source.tokens):,} ids"
        yield sides.changed("tokens", f"the vocabulary differs at {count}: {example(changed[0])}")
    if lost:
        message = f"{len(lost):,} of the source's added_tokens are missing: {example(lost[0])}"
        yield sides.changed("tokens", message, error_if(not sides.is_from_pieces))


def _added_token_changes(sides: Sides, wrong: set[int]) -> Iterator[Finding]:
    source, model = sides.source, sides.model
    shared = [
        index for index in sorted({*source.added, *model.added} - wrong) if source.text(index) and model.text(index)
    ]
    if split := [source.tokens[index] for index in shared if index not in model.added]:
        templates = "".join(source.templates.values())
        in_prompts = [text for text in split[:MAX_SEARCHES] if text.strip() and text in templates]
        example = quoted((in_prompts or split)[0])
        message = f"{plural(len(split), 'added token')} will be split like other text, such as {example}"
        yield sides.changed("added", message, error_if(in_prompts or not sides.is_conversion))
    whole = [model.tokens[index] for index in shared if index not in source.added]
    # The files of a checkpoint differ in which markers they list, and llama.cpp knows some by their spelling.
    if words := [text for text in whole if text[0] + text[-1] not in ("<>", "[]")]:
        message = f"{plural(len(words), 'ordinary token')} will be cut out of any word, such as {quoted(words[0])}"
        yield sides.changed("added", message)
    shown = [model.tokens[index] for index in shared if source.added.get(index) and model.added.get(index) is False]
    if shown and not sides.is_conversion:  # the converter shows those that a server must parse
        message = (
            f"{plural(len(shown), 'token')} will be printed that the source marks special, such as {quoted(shown[0])}"
        )
        yield sides.changed("added", message, error_if(False))


def _merge_changes(sides: Sides) -> Iterator[Finding]:
    expected, found = sides.source.merges, sides.model.merges
    if sides.source.scores and sides.model.scores:
        if not (expected and found):
            return
    elif sides.model.scores:
        yield from _scores_against_merges(sides)
        return
    if expected == found or not expected:
        return
    # A space inside one half of a merge is written as its byte-level character.
    before, after = ([merge.replace(_BYTE_LEVEL_SPACE, " ") for merge in merges] for merges in (expected, found))
    if before == after:
        return
    first = shared_length(before, after)
    was, now = (merges[first] if first < len(merges) else None for merges in (expected, found))
    count = f"there are {len(found):,} merges, and {len(expected):,} in the source"
    words = (
        merge.replace(" ", "") for merges in (expected, found) for merge in merges[first : first + MAX_SEARCHES // 2]
    )
    message = f"merge {first} is {quoted(now)}, but {quoted(was)} in the source; {count}"
    yield sides.changed("merges", "; ".join(filter(None, (message, merged_otherwise(sides, words)))))


def _scores_against_merges(sides: Sides) -> Iterator[Finding]:
    """tokenizer.json lists a SentencePiece model's merges by the score of what they make, and keeps no scores."""
    model = sides.model
    made = [merge.replace(" ", "") for merge in sides.source.merges]
    scores = [model.scores[model.ids[token]] for token in made if token in model.ids]
    is_flat = len(set(scores)) == 1
    if is_flat or any(earlier < later for earlier, later in pairwise(scores)):
        words = (left + right for left, right in zip(made, ["", *made], strict=False))
        if example := merged_otherwise(sides, [*made[: MAX_SEARCHES // 2], *islice(words, MAX_SEARCHES // 2)]):
            # From tokenizer.json alone, the converter gives every token the same score.
            yield sides.changed("scores", f"the scores do not follow the merges: {example}", error_if(not is_flat))


def _score_changes(sides: Sides, wrong: set[int]) -> Iterator[Finding]:
    source, found = sides.source, sides.model.scores
    differing = [
        index
        for index, score in source.scores.items()
        if found.get(index, score) != score and not math.isclose(found[index], score, rel_tol=SCORE_PRECISION)
    ]
    if differing := [index for index in differing if index not in source.added and index not in wrong]:
        first = differing[0]
        example = f"that of token {first} is {found[first]:g}, but {source.scores[first]:g} in the source"
        merges = source.algorithm is Algorithm.PIECE_BPE
        effect = merges and merged_otherwise(sides, (source.text(index) for index in differing))
        yield sides.changed("scores", f"{len(differing):,} scores differ: {effect or example}")


def merged_otherwise(sides: Sides, words: Iterable[str]) -> str | None:
    """Show the first word, spelt as in the vocabulary, that the two merge into other tokens."""
    before, after = merger(sides.source), merger(sides.model)
    for word in islice(words, MAX_SEARCHES):
        if len(word) <= MAX_CHARACTERS and (expected := before(word)) != (found := after(word)):
            is_byte_level = sides.source.algorithm is Algorithm.BYTE_BPE
            text = from_byte_level(word) if is_byte_level else word.replace(WORD_START, " ")
            return tokenizations(text, found, expected)
    return None
