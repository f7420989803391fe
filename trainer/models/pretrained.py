"""A model's small files: all that is needed to check the inputs and render the data, before any weights load."""

import contextlib
import copy
import functools
import json
import os
import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import transformers
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from kfp_rlhf.trainer.config import templates
from kfp_rlhf.trainer.config.common import RenderSettings
from kfp_rlhf.trainer.config.declaration import require_unquantized
from kfp_rlhf.trainer.data.hub_requests import waiting_out_outages
from kfp_rlhf.trainer.data.lengths import memory_limit
from kfp_rlhf.trainer.data.render import Renderer
from kfp_rlhf.trainer.errors import InputError, RlhfError, first_line
from kfp_rlhf.trainer.log import log
from kfp_rlhf.trainer.models.attention import attention_options
from kfp_rlhf.trainer.models.files import ModelFiles
from kfp_rlhf.trainer.models.grouped import experts_options
from kfp_rlhf.trainer.models.hub_kernels import keep_kernels_local
from kfp_rlhf.trainer.models.longrope import original_context
from kfp_rlhf.trainer.models.routers import prepare_routers
from kfp_rlhf.trainer.models.source import ModelSource
from kfp_rlhf.trainer.models.vocabulary import add_tokens, initialise_embeddings

# We check what its loading reports would say, and show our own progress.
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


class Pretrained:
    def __init__(
        self,
        source: ModelSource,
        max_length: int | None,
        chat_template: str = "auto",
        added_tokens: Sequence[str] = (),
        fallback_template: str = templates.DEFAULT,
        options: Sequence[str] | None = None,
    ) -> None:
        self.uri, self._trusted = source.uri, source.trusted
        self._source, self.runs_code = source, source.without_code is not None
        self.folder = Path((source.fetch_small or source.fetch)())
        self._whole = None if source.fetch_small else self.folder
        with self._explained():
            self.config = AutoConfig.from_pretrained(self.folder, **self._code_options(AutoConfig))
            named = copy.deepcopy(self.config)
            named.name_or_path = source.hub_name or self.folder  # Transformers corrects some tokenizers by name.
            self.tokenizer = AutoTokenizer.from_pretrained(
                str(self.folder), config=named, **self._code_options(AutoTokenizer)
            )
            stop_ids = self._listed_stop_ids()
        self._take_processors_template()
        # An export changes in its base's files only what differs from these.
        self.config_as_read, self.template_as_read = self.config.to_dict(), self.tokenizer.chat_template
        self.added_ids_as_read = set(self.tokenizer.added_tokens_decoder)
        keep_kernels_local(self.config)
        self._ignores_code = not self.runs_code and self._drop_own_code()
        is_fast = hasattr(self.tokenizer, "backend_tokenizer")
        if not is_fast or self.tokenizer.vocab_size <= len(self.tokenizer.all_special_ids):
            raise InputError(f"{self.uri} has no usable tokenizer. Put its tokenizer.json beside the weights.")

        require_unquantized(self.config_as_read, self.uri)
        vocabulary = getattr(self.config.get_text_config(), "vocab_size", self.tokenizer.vocab_size)
        if self.tokenizer.vocab_size > vocabulary:
            raise InputError(f"{self.uri} has {vocabulary} embeddings, too few for its tokenizer. Is that another's?")

        self.has_template = chat_template != "auto" or bool(self.tokenizer.chat_template)
        self._choose_template(templates.read_template(chat_template), fallback_template)
        self._set_options(options or ())
        self.new_tokens = add_tokens(self.tokenizer, added_tokens)
        stop_ids = [id_ for id_ in stop_ids if 0 <= id_ < len(self.tokenizer)]
        self.renderer = Renderer(self.tokenizer, stop_ids, self._fitting(max_length))

    @property
    def address(self) -> tuple[str, str | None]:
        """What `from_pretrained` finds it by: a folder or a hub name, and the commit of the second."""
        source = self._source
        if source.hub_name:
            return source.hub_name, source.uri.partition("@")[2]
        return f"{source.uri}/{source.subfolder}" if source.subfolder else source.uri, None

    @functools.cached_property
    def known_ids(self) -> int:
        """How many ids the tokenizer has a text for. A model's tables are often padded with more rows."""
        return int(max(self.tokenizer.get_vocab().values())) + 1

    def fetch(self) -> Path:
        """Its folder, with the weights."""
        self._whole = self._whole or self._source.fetch()  # A second fetch would check every file again.
        return self._whole

    def own_class(self, auto_class: Any) -> Any:
        """The class that its own code has for this use."""
        reference, options = self.config.auto_map[auto_class.__name__], self._code_options(auto_class)
        with self._explained():
            return get_class_from_dynamic_module(reference, self.folder, code_revision=options.get("code_revision"))

    @classmethod
    def rendering(cls, source: ModelSource, settings: RenderSettings, **more: Any) -> Self:
        """The model with the length, the template and the template's options that these settings give."""
        return cls(source, settings.max_length, settings.chat_template, options=settings.chat_template_options, **more)

    def is_a(self, suffix: str) -> bool:
        """Whether its weights were saved from a class such as `...ForSequenceClassification`."""
        return any(name.endswith(suffix) for name in self.config.architectures or ())

    def brings(self, auto_class: Any) -> bool:
        """Whether its own code, which the user trusts, has the class for this use."""
        return auto_class.__name__ in getattr(self.config, "auto_map", ())

    def shares_vocabulary(self, reader: "Pretrained") -> bool:
        """Whether `reader` takes every id of this model, and means the same by it. It may have more of its own."""
        ours, theirs = self.config.get_text_config().vocab_size, reader.config.get_text_config().vocab_size
        return bool(ours <= theirs and self.tokenizer.get_vocab().items() <= reader.tokenizer.get_vocab().items())

    def load(self, auto_class: Any, new_head: bool = False, **overrides: Any) -> tuple[PreTrainedModel, set[str]]:
        """The model, and the names of the weights that the checkpoint lacked, which only a new head may.

        Weights keep the type that they were stored in, and so stay a map of their file until a strategy places them.
        """
        config = copy.deepcopy(self.config)
        config.update({"dtype": None, **overrides})  # A configuration may name another type than the weights have.
        folder, is_own = (
            self.fetch(),
            self.brings(auto_class) or auto_class.__module__.startswith("transformers_modules"),
        )
        with self._explained():
            model, report = auto_class.from_pretrained(
                str(folder),
                **self._code_options(auto_class),
                **({} if is_own else self._kernel_options()),
                config=config,
                dtype="auto",
                use_kernels=False,  # Or transformers would fetch code from the hub, and run it.
                weights_only=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        fresh = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        in_body = {name for name in fresh if name.startswith(f"{model.base_model_prefix}.") and "pooler" not in name}
        if lacking := in_body if new_head else fresh:
            raise InputError(f"{self.uri} has no weights of the right shape for {min(lacking)}, which it needs here.")
        unused = [name for name in report["unexpected_keys"] if name.startswith(f"{model.base_model_prefix}.")]
        if self._ignores_code and (unused := [name for name in unused if "pooler" not in name]):
            raise needs_code(self.uri, f", for transformers' code has no use for its {min(unused)}")
        # With a padding index, the stop token's embedding would not learn wherever it doubles as the pad token.
        model.get_input_embeddings().padding_idx = None
        prepare_routers(model)
        initialise_embeddings(model, self.new_tokens)
        return model, fresh

    def _kernel_options(self) -> dict[str, Any]:
        """Sequences on both sides of LongRoPE's limit can share no tokens, so those run padded."""
        may_cross = self.renderer.max_length > (original_context(self.config) or self.renderer.max_length)
        return ({} if may_cross else attention_options(self.config)) | experts_options(self.config)

    def _take_processors_template(self) -> None:
        """Some multimodal models have their chat template only in the processor's file."""
        if not self.tokenizer.chat_template and (self.folder / "chat_template.json").exists():
            with self._explained():
                files = ModelFiles.in_folder(self.folder)
                self.tokenizer.chat_template = files.parsed("chat_template.json").get("chat_template")

    def _code_options(self, auto_class: Any) -> dict[str, Any]:
        commit = self._source.code_commits.get(auto_class.__name__)
        return {"trust_remote_code": self.runs_code} | ({"code_revision": commit} if commit else {})

    def _drop_own_code(self) -> bool:
        """Whether it has any. An export must not name code that it lacks, and that did not train it.

        Many models still bring code that transformers has since taken in. So it takes a sign of a difference to refuse.
        """
        of_model = vars(self.config).pop("auto_map", None) or {}
        if not any([of_model, self.tokenizer.init_kwargs.pop("auto_map", None)]):
            return False
        own = {str(reference).rpartition(".")[2] for reference in of_model.values()}
        known = {name.lower() for name in dir(transformers)}
        for name in own.intersection(self.config.architectures or ()):
            if name.lower() not in known:
                raise needs_code(self.uri, f", for its weights are those of a {name}, which transformers lacks")
        log.info(f"{self.uri} brings its own code, but without trust_remote_code it runs on that of transformers.")
        return True

    def _choose_template(self, chosen: str | None, fallback: str) -> None:
        tokenizer = self.tokenizer
        tokenizer.eos_token = tokenizer.eos_token or tokenizer.sep_token
        if tokenizer.eos_token is None:
            raise InputError(f"The tokenizer of {self.uri} has no end token, so a reply could not stop.")
        if chosen is None and tokenizer.chat_template:
            return
        template = fallback if chosen is None else chosen
        first = tokenizer("a").input_ids[0]
        adds_bos = first != tokenizer("a", add_special_tokens=False).input_ids[0]
        if adds_bos and template in (templates.DEFAULT, templates.PLAIN):
            tokenizer.bos_token = tokenizer.convert_ids_to_tokens(first)
            template = templates.BOS + template
        tokenizer.chat_template = template

    def _set_options(self, options: Sequence[str]) -> None:
        given = self.tokenizer.chat_template
        named = given if isinstance(given, dict) else {"": given}
        for option in templates.parse_options(options):
            if not any(templates.reads(text, option) for text in named.values()):
                raise InputError(
                    f"chat_template_options has '{option}', which the template for {self.uri} never reads."
                )
        named = {name: templates.with_options(text, options) for name, text in named.items()}
        self.tokenizer.chat_template = named.get("", named)

    def _listed_stop_ids(self) -> list[int]:
        listed = [getattr(self.config.get_text_config(), "eos_token_id", None)]
        if os.path.lexists(file := self.folder / "generation_config.json"):
            listed.append(json.loads(file.read_bytes()).get("eos_token_id"))
        ids = [id_ for entry in listed for id_ in (entry if isinstance(entry, list) else [entry])]
        return [id_ for id_ in ids if id_ is not None]

    def _fitting(self, given: int | None) -> int:
        max_length = given or memory_limit(self.config.get_text_config())
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None) or max_length
        if "roberta" in self.config.model_type:  # Its positions start after the padding index.
            positions -= 2
        if given and positions < given:
            log.info(f"{self.uri} takes at most {positions} tokens, which is below max_length.")
        return int(min(positions, max_length))

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            # A model's own code may ask the hub for more.
            with waiting_out_outages(self.uri) if self.runs_code else contextlib.nullcontext():
                yield
        except (MemoryError, RuntimeError, RlhfError):
            raise
        except Exception as error:  # A damaged file makes the libraries fail in ways of all kinds.
            if not self._trusted and "trust_remote_code=True" in str(error):
                raise needs_code(self.uri) from None
            if isinstance(error, pickle.UnpicklingError):
                raise InputError(
                    f"The pickled weights of {self.uri} are damaged, or hold more than tensors and so could run code. "
                    "Give them as safetensors."
                ) from None
            raise InputError(f"Cannot load {self.uri}: {type(error).__name__}: {first_line(error)}.") from None


def needs_code(uri: str, why: str = "") -> InputError:
    return InputError(
        f"{uri} needs Python code of its own to load{why}. Read that code, and if you trust it, give "
        "--trust-remote-code."
    )
