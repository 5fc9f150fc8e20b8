/** @file The JSON that each assemblage method embeds in its page. A matrix has one row per sample, one column per taxon. */

/** The keys that all methods have. */
export interface AnalysisData {
  samples: string[];
  taxa: string[];
}

/** A dendrogram as one polyline: `height` is the merge distance, and `along` the position on the sample axis. */
export interface Dendrogram {
  height: number[];
  along: number[];
}

/** The percentages of a group of taxa, optionally with their 95 % limits. */
export interface TaxonPercentages {
  taxa: string[];
  percent: number[][];
  percent_low?: number[][] | null;
  percent_high?: number[][] | null;
}

/** A sediment core: the indices of its samples in depth order, and its CONISS zones. */
export interface Core {
  name: string;
  rows: number[];
  zones: { zone: string | number; top: number; bottom: number }[];
  significant_zones: number;
}

/** The result of `composition`. */
export interface CompositionData extends AnalysisData, TaxonPercentages {
  method: "composition";
  depths: number[];
  depth_unit: string;
  cores: Core[];
  trees: Dendrogram[];
  outside_sum: TaxonPercentages;
  confidence?: { scores: number[]; densities: Record<string, number[]> } | null;
}

/** The result of `pca`. `scores` has one row per sample, and `loadings` one per taxon. */
export interface PcaData extends AnalysisData {
  method: "pca";
  groups: string[] | null;
  scores: number[][];
  loadings: number[][];
  explained_percent: number[];
}

/** The result of `cluster`. `order` lists the sample indices in dendrogram order. */
export interface ClusterData extends AnalysisData {
  method: "cluster";
  groups: string[] | null;
  order: number[];
  clusters: number[];
  amounts: number[][];
  tree: Dendrogram;
}

/** One chi-square test; its matrices have one row per sector. */
export interface ChiSquareTest {
  name: string;
  taxa: string[];
  sectors: string[];
  observed: number[][];
  expected: number[][];
  contributions_percent: number[][];
  statistic: number;
  degrees_of_freedom: number;
  p_value_holm: number;
  differs: boolean;
}

/** The result of `chi-square`. */
export interface ChiSquareData extends AnalysisData {
  method: "chi-square";
  tests: ChiSquareTest[];
}

/** The mixture model of one sample; its arrays have one count per taxon. */
export interface MixtureFit {
  sample: string;
  weights: Record<string, { mean: number; interval: number[] }>;
  observed: number[];
  expected: number[];
  expected_low: number[];
  expected_high: number[];
  fits: boolean;
  converged: boolean;
  predictive_p_value: number;
  r_hat: number;
  effective_draws: number;
  divergences: number;
}

/** The result of `mixture`. */
export interface MixtureData extends AnalysisData {
  method: "mixture";
  sources: string[];
  mixtures: MixtureFit[];
}

/** The result of any method. */
export type AssemblageData = CompositionData | PcaData | ClusterData | ChiSquareData | MixtureData;
