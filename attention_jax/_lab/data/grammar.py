"""A generated English→French task with known word alignments.

It cannot be translated word by word. It has gender and number agreement, adjectives that move behind their noun,
pronouns that move before their verb, two-part negation, contraction and elision.
"""

import random
from typing import NamedTuple

# English singular and plural, French singular and plural, gender.
_PEOPLE_AND_ANIMALS = """
man men homme hommes m, woman women femme femmes f, boy boys garçon garçons m, girl girls fille filles f,
child children enfant enfants m, dog dogs chien chiens m, cat cats chat chats m, horse horses cheval chevaux m,
bird birds oiseau oiseaux m, cow cows vache vaches f, goat goats chèvre chèvres f, mouse mice souris souris f,
queen queens reine reines f, king kings roi rois m, doctor doctors médecin médecins m, fox foxes renard renards m,
rabbit rabbits lapin lapins m, turtle turtles tortue tortues f, bee bees abeille abeilles f, wolf wolves loup loups m
"""
_THINGS = """
house houses maison maisons f, car cars voiture voitures f, book books livre livres m, table tables table tables f,
tree trees arbre arbres m, flower flowers fleur fleurs f, boat boats bateau bateaux m, door doors porte portes f,
garden gardens jardin jardins m, bridge bridges pont ponts m, apple apples pomme pommes f, wall walls mur murs m,
school schools école écoles f, hat hats chapeau chapeaux m, chair chairs chaise chaises f, train trains train trains m
"""
# English, French masculine and feminine, masculine plural. The first six stand before their noun.
_ADJECTIVES = """
small petit petite petits, big grand grande grands, pretty joli jolie jolis, good bon bonne bons,
bad mauvais mauvaise mauvais, young jeune jeune jeunes, red rouge rouge rouges, black noir noire noirs,
white blanc blanche blancs, green vert verte verts, blue bleu bleue bleus, gray gris grise gris,
heavy lourd lourde lourds, strange étrange étrange étranges, dirty sale sale sales, quiet calme calme calmes,
famous célèbre célèbre célèbres, dangerous dangereux dangereuse dangereux
"""
# English plural and singular, French singular and plural.
_VERBS = """
see sees voit voient, like likes aime aiment, find finds trouve trouvent, watch watches regarde regardent,
push pushes pousse poussent, draw draws dessine dessinent, follow follows suit suivent, hide hides cache cachent,
wash washes lave lavent, avoid avoids évite évitent, choose chooses choisit choisissent, touch touches touche touchent
"""
_PREPOSITIONS = {"behind": "derrière", "under": "sous", "with": "avec", "near": "près de", "around": "autour de"}
_ADVERBS = {"often": "souvent", "always": "toujours", "rarely": "rarement", "sometimes": "parfois"}
_ELIDING = {"le": "l'", "la": "l'", "ne": "n'", "de": "d'"}
_CONTRACTIONS = {("de", "le"): "du", ("de", "les"): "des", ("de", "des"): "de"}


class AlignedPair(NamedTuple):
    """A sentence, its translation, and which words translate which.

    Attributes:
        source: The sentence.
        target: Its translation.
        links: (source word, target word) indices, from 0, into the sentences split at spaces.
    """

    source: str
    target: str
    links: frozenset[tuple[int, int]]


def _table(text: str) -> list[list[str]]:
    return [entry.split() for entry in text.split(",")]


_SUBJECTS = _table(_PEOPLE_AND_ANIMALS)
_OBJECTS = _SUBJECTS + _table(_THINGS)
_ADJECTIVES_BEFORE = _table(_ADJECTIVES)[:6]
_ADJECTIVES_AFTER = _table(_ADJECTIVES)[6:]
_VERB_FORMS = _table(_VERBS)
# French words, each with the indices of the English words that it translates.
_French = list[tuple[str, set[int]]]


def sample(rng: random.Random) -> AlignedPair:
    """Draws one sentence pair. The English determines the French."""
    writer = _Writer(rng)
    french = writer.clause()
    if rng.random() < 0.3:
        french += writer.say(*rng.choice([("and", "et"), ("but", "mais")])) + writer.clause()
    french = _join_words(french + writer.say(".", "."))
    english = [
        "an" if word == "a" and writer.english[index + 1][0] in "aeiou" else word
        for index, word in enumerate(writer.english)
    ]
    links = frozenset((source, target) for target, (_, sources) in enumerate(french) for source in sources)
    return AlignedPair(" ".join(english), " ".join(word for word, _ in french), links)


class _Writer:
    """Writes the English from left to right, and returns French pieces for the caller to put in French order."""

    def __init__(self, rng: random.Random):
        self.rng = rng
        self.english: list[str] = []

    def say(self, english: str, french: str) -> _French:
        self.english.append(english)
        return [(word, {len(self.english) - 1}) for word in french.split()]

    def clause(self) -> _French:
        rng = self.rng
        plural = rng.random() < 0.4
        subject = self.noun_phrase(_SUBJECTS, plural)
        verb = rng.choice(_VERB_FORMS)
        negation = []
        adverb = []
        if rng.random() < 0.25:
            negation = self.say("do" if plural else "does", "") + self.say("not", "ne pas")
        elif rng.random() < 0.3:
            adverb = self.say(*rng.choice(list(_ADVERBS.items())))
        action = self.say(verb[0 if plural or negation else 1], verb[2 + plural])
        pronoun = []
        direct_object = []
        if rng.random() < 0.2:
            pronoun = self.say(*rng.choice([("him", "le"), ("her", "la"), ("them", "les")]))
        else:
            direct_object = self.noun_phrase(_OBJECTS, rng.random() < 0.4, negated=bool(negation))
        french = subject + negation[:1] + pronoun + action + negation[1:] + adverb + direct_object
        if rng.random() < 0.4:
            french += self.say(*rng.choice(list(_PREPOSITIONS.items())))
            french += self.noun_phrase(_OBJECTS, rng.random() < 0.4)
        return french

    def noun_phrase(self, nouns: list[list[str]], plural: bool, negated: bool = False) -> _French:
        rng = self.rng
        noun = rng.choice(nouns)
        feminine = noun[4] == "f"
        has_before = rng.random() < 0.35

        def adjective(choices: list[list[str]]) -> _French:
            english, masculine_singular, feminine_singular, masculine_plural = rng.choice(choices)
            if feminine:
                return self.say(english, feminine_singular + "s" * plural)
            return self.say(english, masculine_plural if plural else masculine_singular)

        if rng.random() < 0.6:
            article = self.say("the", "les" if plural else "la" if feminine else "le")
        else:
            french = "de" if negated or (plural and has_before) else "des" if plural else "un" + "e" * feminine
            article = self.say("some" if plural else "a", french)
        before = adjective(_ADJECTIVES_BEFORE) if has_before else []
        after = adjective(_ADJECTIVES_AFTER) if rng.random() < 0.5 else []
        return article + before + self.say(noun[plural], noun[2 + plural]) + after


def _join_words(french: _French) -> _French:
    """Elides (le oiseau → l'oiseau), then contracts (de le → du), working from the right so that elision wins."""
    joined: _French = []
    for word, sources in reversed(french):
        following, following_sources = joined[-1] if joined else (".", set())
        if word in _ELIDING and following[0] in "aeéiouh":
            joined[-1] = (_ELIDING[word] + following, sources | following_sources)
        elif word == "de" and (following == "de" or following.startswith("d'")):
            joined[-1] = (following, sources | following_sources)
        elif word == "de" and following == "des" and joined[-2][0][0] in "aeéiouh":
            joined[-2:] = [("d'" + joined[-2][0], sources | following_sources | joined[-2][1])]
        elif (word, following) in _CONTRACTIONS:
            joined[-1] = (_CONTRACTIONS[word, following], sources | following_sources)
        else:
            joined.append((word, sources))
    return joined[::-1]
