#pragma once

// The rules and amendments that rows of the table of families name.

#include "model/config/kinds.h"
#include "model/config/settings.h"

namespace kvcache::config {

// As in Pattern.
Kinds FromLetters(Settings& settings, std::string_view letters, std::string_view period,
                  int64_t layers);

// Rules, each for Pattern::rule.
Kinds GuessedKinds(Settings& settings, int64_t layers);  // For an architecture that is not known.
Kinds Qwen2Kinds(Settings& settings, int64_t layers);
Kinds Qwen2MoeKinds(Settings& settings, int64_t layers);
Kinds Cohere2MoeKinds(Settings& settings, int64_t layers);
Kinds Llama4Kinds(Settings& settings, int64_t layers);
Kinds SmolLm3Kinds(Settings& settings, int64_t layers);
Kinds MimoKinds(Settings& settings, int64_t layers);
Kinds MuseKinds(Settings& settings, int64_t layers);
Kinds MiniMaxM3Kinds(Settings& settings, int64_t layers);
Kinds JambaKinds(Settings& settings, int64_t layers);
Kinds ZambaKinds(Settings& settings, int64_t layers);
Kinds BambaKinds(Settings& settings, int64_t layers);
Kinds Lfm2Kinds(Settings& settings, int64_t layers);
Kinds KimiLinearKinds(Settings& settings, int64_t layers);
Kinds InklingKinds(Settings& settings, int64_t layers);
Kinds OlmoHybridKinds(Settings& settings, int64_t layers);

// Amendments, each for Family::amend.
void EndWithFullLayer(Settings& settings, Kinds& kinds);
void IndexFullLayers(Settings& settings, Kinds& kinds);
void DropCrossAttention(Settings& settings, Kinds& kinds);
void ApplyBlockConfigs(Settings& settings, Kinds& kinds);
void AttendTwice(Settings& settings, Kinds& kinds);
void UnrollHrm(Settings& settings, Kinds& kinds);
void UnrollDory(Settings& settings, Kinds& kinds);
void UnrollInkling(Settings& settings, Kinds& kinds);
void DoubleSlidingHeads(Settings& settings, Kinds& kinds);
void DoubleHeadWidth(Settings& settings, Kinds& kinds);
void HalveLocalAttention(Settings& settings, Kinds& kinds);
void DeriveOlmoMixer(Settings& settings, Kinds& kinds);

}  // namespace kvcache::config
